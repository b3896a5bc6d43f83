"""Lazy or eager. `import torch` may load Habana's plugin, which fixes the mode for the life of the process."""

import functools
import importlib.metadata
import os
from dataclasses import replace

from gaudi_models.base.options import RunOptions
from gaudi_models.errors import DeviceError, OptionError

MODE_VARIABLE = "PT_HPU_LAZY_MODE"
SHARING_VARIABLE, GELU_VARIABLE = "PT_HPU_WEIGHT_SHARING", "PT_HPU_FORCE_TANH_FOR_GELU"
CARD_VARIABLE = "GAUDI_MODELS_EMULATED_CARD"  # It tells another program the card and the release.


def mode_environment(mode: str) -> dict[str, str]:
    if mode == "eager":
        return {MODE_VARIABLE: "0"}
    return {
        MODE_VARIABLE: "1",
        "PT_HPU_ENABLE_LAZY_COLLECTIVES": "true",  # Otherwise no graph can hold a collective.
        SHARING_VARIABLE: "0",  # Otherwise the bridge keeps every weight for good, and dropped models fill the card.
    }


@functools.cache
def torch_version() -> str:
    return importlib.metadata.version("torch")


def why_unusable(device: str, mode: str) -> str:
    """Lazy mode needs Intel's fork of torch, which marks its version. Returns "" if the mode can be used."""
    if (device, mode) != ("hpu", "lazy") or torch_version().partition("+")[2].startswith(("git", "hpu")):
        return ""
    return f"lazy mode needs Intel's fork of torch, as in its pytorch-installer image, and this is {torch_version()}"


def choose_mode(options: RunOptions) -> str:
    """--hpu_mode, else the variable, else what the fast path needs, else eager, as on current releases."""
    if options.hpu_mode or MODE_VARIABLE not in os.environ:
        return options.needed_mode or "eager"
    value = os.environ[MODE_VARIABLE]
    mode = "eager" if value == "0" else "lazy"
    if options.needed_mode not in ("", mode):
        flag = "--use_hpu_graphs" if options.graphs else "--torch_compile"
        raise OptionError(f"{flag} needs {options.needed_mode} mode, and {MODE_VARIABLE}={value} asks for {mode}")
    return mode


def with_its_mode(options: RunOptions) -> RunOptions:
    """On a Gaudi, with the mode named, so that it stays when other options change."""
    return replace(options, hpu_mode=choose_mode(options)) if options.on_gaudi else options


def set_mode(options: RunOptions) -> None:
    """Call before torch is imported."""
    if reason := why_unusable(options.device, mode := choose_mode(options)):
        raise DeviceError(reason)
    os.environ.update(mode_environment(mode))
