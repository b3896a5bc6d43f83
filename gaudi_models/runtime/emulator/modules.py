"""The tree of `habana_frameworks`. As in the real one, importing a module is what sets its part up."""

import importlib
import importlib.abc
import importlib.machinery
import importlib.metadata
import os
import re
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from gaudi_models.devices.cards import PLUGIN
from gaudi_models.devices.mode import MODE_VARIABLE
from gaudi_models.runtime.emulator import collectives, device, graphs, kernels
from gaudi_models.runtime.emulator.attention import FusedSDPA, fp8_fused_sdpa
from gaudi_models.runtime.emulator.card import CARD
from gaudi_models.runtime.emulator.compiler import hpu_backend
from gaudi_models.runtime.emulator.interception import Interception
from gaudi_models.runtime.emulator.ops import define_ops

Names = dict[str, Any]

_ROOT = "habana_frameworks"
_EAGER_BY_DEFAULT_SINCE = (1, 21)
_RANDOM_STATE = "get_rng_state set_rng_state"  # the host's, since the host draws
_DEVICE_NAMES = (
    "is_available device_count current_device set_device get_device_name synchronize memory_stats memory_allocated "
    "max_memory_allocated memory_reserved reset_peak_memory_stats recompute_sdp_enabled enable_recompute_sdp "
    "sdp_kernel Stream Event"
)


def _exported(source: Any, names: str) -> Names:
    return {name: getattr(source, name) for name in names.split()}


def _plugin() -> Names:
    default = "0" if CARD.release_number >= _EAGER_BY_DEFAULT_SINCE else "1"
    CARD.lazy = os.environ.get(MODE_VARIABLE, default) != "0"
    torch._dynamo.register_backend(hpu_backend, "hpu_backend")
    Interception().__enter__()  # for the life of the process, as a loaded plugin is
    parts = {name: importlib.import_module(f"{_ROOT}.torch.{name}") for name in ("core", "hpu")}
    torch._register_device_module("hpu", parts["hpu"])
    return parts | {"EMULATED": True, "_ops": define_ops()}


def _hpu() -> Names:
    lazy_only = "HPUGraph graph wrap_in_hpu_graph wrap_in_hpu_graph_func" if CARD.lazy else ""
    random = importlib.import_module(f"{_ROOT}.torch.hpu.random")
    return _exported(device, _DEVICE_NAMES) | _exported(graphs, lazy_only) | {"random": random}


def _hccl() -> Names:
    collectives.register_hccl()
    return _exported(collectives, "initialize_distributed_hpu")


_MODULES: dict[str, Callable[[], Names]] = {
    "": dict,
    ".torch": _plugin,
    ".torch.core": lambda: _exported(device, "mark_step"),
    ".torch.hpu": _hpu,
    ".torch.hpu.metrics": lambda: _exported(device, "metric_global"),
    ".torch.hpu.random": lambda: _exported(torch.default_generator, "manual_seed") | _exported(torch, _RANDOM_STATE),
    ".torch.utils": dict,
    ".torch.utils.internal": lambda: _exported(device, "is_lazy"),
    ".torch.utils.experimental": lambda: _exported(device, "synDeviceType _get_device_type _is_fp16_supported"),
    ".torch.hpex": dict,
    ".torch.hpex.kernels": lambda: (
        {"FusedSDPA": FusedSDPA, "fp8_fused_sdpa": fp8_fused_sdpa}
        | _exported(kernels, "RotaryPosEmbeddingHelperV2 RotaryPosEmbeddingMode apply_rotary_pos_emb")
    ),
    ".torch.hpex.normalization": lambda: _exported(kernels, "FusedRMSNorm"),
    ".torch.distributed": dict,
    ".torch.distributed.hccl": _hccl,
}


class _Plugin(importlib.metadata.Distribution):
    def read_text(self, filename: str) -> str | None:
        return f"Name: {PLUGIN}\nVersion: {CARD.release}\n" if filename == "METADATA" else None

    def locate_file(self, path: Any) -> Any:
        return Path(path)


class PackageFinder(importlib.metadata.DistributionFinder, importlib.abc.Loader):
    """Serves the modules, and the package metadata from which callers read the release."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        known = name.startswith(_ROOT) and name.removeprefix(_ROOT) in _MODULES
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if known else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(_MODULES[module.__name__.removeprefix(_ROOT)]())

    def find_distributions(self, context: Any = None) -> list[importlib.metadata.Distribution]:
        wanted = re.sub("[_.]", "-", getattr(context, "name", None) or "")
        return [_Plugin()] if wanted == PLUGIN else []
