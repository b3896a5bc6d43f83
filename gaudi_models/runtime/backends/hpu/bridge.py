"""Importing Habana's bridge to torch, and opening this rank's card."""

import importlib
import logging
import os
import time
from collections import Counter
from typing import Any

from gaudi_models.devices.cards import PLUGIN, installed_release, visible_modules
from gaudi_models.errors import DeviceError, first_line

logger = logging.getLogger(__name__)

_OPEN_SECONDS = 60.0
_OPEN_PAUSE_SECONDS = 10.0


class Bridge:
    """The parts of `habana_frameworks.torch` that the backend calls."""

    def __init__(self) -> None:
        _choose_module()
        self.core, self.hpu = _load("core"), _load("hpu")
        self.lazy: bool = _load("utils.internal").is_lazy()
        self.release = installed_release()
        self.emulated: bool = getattr(_load(""), "EMULATED", False)
        kernels = _load("hpex.kernels")
        self.attention = kernels.FusedSDPA
        self.fp8_attention = kernels.fp8_fused_sdpa
        self.rope = kernels.RotaryPosEmbeddingHelperV2
        self.rms_norm = _load("hpex.normalization").FusedRMSNorm
        _load("distributed.hccl")  # the import registers the library
        self.generation = self._open_card()
        metric = _load("hpu.metrics").metric_global  # It gives None if metrics are off.
        self.compilations, self._fallbacks = metric("graph_compilation"), metric("cpu_fallback")

    def compiled_shapes(self) -> int:
        """How often this process has run the graph compiler."""
        return dict(self.compilations.stats())["TotalNumber"] if self.compilations else 0

    def fallbacks(self) -> Counter[str]:
        """By op, how often the host has computed it in the card's place."""
        return Counter(dict(self._fallbacks.stats())["FallbackOps"] if self._fallbacks else {})

    def _open_card(self) -> str:
        """After a process was killed, the driver takes some seconds to reset its card."""
        if not self.hpu.is_available():
            raise DeviceError("habana_frameworks sees no card; `gaudi-models doctor` looks for the cause")
        deadline = time.monotonic() + _OPEN_SECONDS
        while True:
            try:
                return self.hpu.get_device_name()
            except RuntimeError as error:
                if time.monotonic() > deadline:
                    raise DeviceError(f"cannot open the card; is it in use? ({first_line(error)})") from error
                logger.warning("the card did not open, trying again (%s)", first_line(error))
                time.sleep(_OPEN_PAUSE_SECONDS)


def _choose_module() -> None:
    """Habana's hccl does this too, but only for several ranks."""
    modules, rank = visible_modules(), int(os.environ.get("LOCAL_RANK", 0))
    if modules is not None:
        if rank >= len(modules):
            raise DeviceError(f"rank {rank} needs a card, and HABANA_VISIBLE_MODULES names {len(modules)}")
        os.environ["HLS_MODULE_ID"] = str(modules[rank])


def _load(name: str) -> Any:
    try:
        return importlib.import_module(f"habana_frameworks.torch.{name}".rstrip("."))
    except (ImportError, AssertionError, OSError) as error:  # it asserts that torch is the one it was built for
        raise DeviceError(
            f"cannot import habana_frameworks ({first_line(error)}); it needs Intel's {PLUGIN} and the torch "
            "that came with it. With no card, use --device hpu-emulated"
        ) from error
