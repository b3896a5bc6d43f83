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
from gaudi_models.runtime.emulator import attention, collectives, device, graphs, kernels, metrics, streams
from gaudi_models.runtime.emulator.card import CARD
from gaudi_models.runtime.emulator.compiler import hpu_backend
from gaudi_models.runtime.emulator.interception import intercept
from gaudi_models.runtime.emulator.ops import define_ops
from gaudi_models.runtime.emulator.patches import patch_torch

Names = dict[str, Any]

_ROOT = "habana_frameworks"
_EAGER_BY_DEFAULT_SINCE = (1, 21)
_GRAPHS_ALWAYS_NAMED_SINCE = (1, 24)  # or earlier
_LOADED_WITH_THE_PLUGIN = ("utils.internal", "utils.experimental", "core", "hpu", "hpu.metrics", "distributed.hccl")
_COMPRESSOR = "neural-compressor-pt"  # Intel's images have it, and vllm-gaudi asks for its version.
_RANDOM_STATE = "get_rng_state set_rng_state"  # the host's, since the host draws
_DEVICE_NAMES = (
    "is_available device_count current_device set_device get_device_name synchronize memory_stats memory_allocated "
    "max_memory_allocated memory_reserved reset_peak_memory_stats recompute_sdp_enabled enable_recompute_sdp "
    "sdp_kernel mem_get_info"
)


def _exported(source: Any, names: str) -> Names:
    return {name: getattr(source, name) for name in names.split()}


def _plugin() -> Names:
    default = "0" if CARD.release_number >= _EAGER_BY_DEFAULT_SINCE else "1"
    CARD.lazy = os.environ.get(MODE_VARIABLE, default) != "0"
    torch._dynamo.register_backend(hpu_backend, "hpu_backend")
    intercept()
    patch_torch()
    metrics.save_each_change()
    parts = {name: importlib.import_module(f"{_ROOT}.torch.{name}") for name in _LOADED_WITH_THE_PLUGIN}
    torch._register_device_module("hpu", parts["hpu"])
    return {"EMULATED": True, "_ops": define_ops(), "torch": torch}


def _hpu() -> Names:
    has_graphs = CARD.lazy or CARD.release_number >= _GRAPHS_ALWAYS_NAMED_SINCE
    of_graphs = "HPUGraph graph wrap_in_hpu_graph wrap_in_hpu_graph_func" if has_graphs else ""
    random = importlib.import_module(f"{_ROOT}.torch.hpu.random")
    names = _exported(device, _DEVICE_NAMES) | _exported(streams, "Stream Event current_stream stream")
    return names | _exported(graphs, of_graphs) | {"random": random}


def _kernels() -> Names:
    """As in the bridge, a class hides the module of its name."""
    importlib.import_module(f"{_ROOT}.torch.hpex.kernels.FusedSDPA")
    rope = _exported(kernels, "RotaryPosEmbeddingHelperV2 RotaryPosEmbeddingMode apply_rotary_pos_emb")
    return _exported(attention, "FusedSDPA fp8_fused_sdpa") | rope


def _hccl() -> Names:
    collectives.register_hccl()
    return _exported(collectives, "initialize_distributed_hpu")


_MODULES: dict[str, Callable[[], Names]] = {
    "": dict,
    ".torch": _plugin,
    ".torch.core": lambda: _exported(device, "mark_step hpu_inference_set_env hpu_initialize"),
    ".torch.hpu": _hpu,
    ".torch.hpu.metrics": lambda: _exported(metrics, "metric_global metric_localcontext"),
    ".torch.hpu.random": lambda: (
        dict.fromkeys(("manual_seed", "manual_seed_all"), torch.default_generator.manual_seed)
        | _exported(torch, _RANDOM_STATE)
    ),
    ".torch.internal": dict,
    ".torch.internal.bridge_config": lambda: _exported(device, "env_setting get_pt_compile_only_mode"),
    ".torch.utils": dict,
    ".torch.utils.internal": lambda: _exported(device, "is_lazy"),
    ".torch.utils.experimental": lambda: _exported(device, "synDeviceType _get_device_type _is_fp16_supported"),
    ".torch.hpex": dict,
    ".torch.hpex.kernels": _kernels,
    ".torch.hpex.kernels.FusedSDPA": lambda: _exported(attention, "is_gqa gqa_input_reshape_fwd gqa_output_reshape"),
    ".torch.hpex.normalization": lambda: _exported(kernels, "FusedRMSNorm"),
    ".torch.distributed": dict,
    ".torch.distributed.hccl": _hccl,
}


class _Package(importlib.metadata.Distribution):
    def __init__(self, name: str, version: str) -> None:
        self._text = f"Name: {name}\nVersion: {version}\n"

    def read_text(self, filename: str) -> str | None:
        return self._text if filename == "METADATA" else None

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
        versions = {PLUGIN: CARD.release} | ({_COMPRESSOR: "0"} if CARD.guest else {})
        return [_Package(wanted, versions[wanted])] if wanted in versions else []
