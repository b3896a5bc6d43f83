"""The functions of `habana_frameworks.torch.hpu` and `.core` that concern the device itself."""

import contextlib
import enum
from collections.abc import Iterator
from typing import Any

from gaudi_models.devices import choosing as devices
from gaudi_models.runtime.emulator.card import CARD, NotEmulated


def mark_step(device_str: str = "", sync: bool = False) -> None:
    CARD.mark_step()


def is_lazy() -> bool:
    return CARD.lazy


def is_available() -> bool:
    return True


def device_count() -> int:
    return devices.emulated_card_count()


def current_device() -> int:
    return 0


def set_device(device: Any) -> None:
    get_device_name(device)


def get_device_name(device: Any = None) -> str:
    assert not isinstance(device, int) or 0 <= device < device_count(), "Invalid device id"
    return CARD.name


synDeviceType = enum.Enum("synDeviceType", "synDeviceGaudi synDeviceGaudi2 synDeviceGaudi3")


def _get_device_type() -> synDeviceType:
    return synDeviceType[f"synDevice{CARD.name.capitalize()}"]


def _is_fp16_supported() -> bool:
    return True


def synchronize() -> None:
    CARD.wait("synchronize()")


def memory_stats(device: Any = None) -> dict[str, int]:
    return {"Limit": CARD.capacity, "InUse": CARD.in_use, "MaxInUse": CARD.peak}


def memory_allocated(device: Any = None) -> int:
    return CARD.in_use


def max_memory_allocated(device: Any = None) -> int:
    return CARD.peak


def memory_reserved(device: Any = None) -> int:
    return CARD.capacity


def reset_peak_memory_stats(device: Any = None) -> None:
    CARD.peak = CARD.in_use


def recompute_sdp_enabled() -> bool:
    return CARD.recompute


def enable_recompute_sdp(enabled: bool) -> None:
    CARD.recompute = enabled


@contextlib.contextmanager
def sdp_kernel(enable_recompute: bool = True) -> Iterator[None]:
    before, CARD.recompute = CARD.recompute, enable_recompute
    try:
        yield
    finally:
        CARD.recompute = before


def mem_get_info(device: Any = None) -> tuple[int, int]:
    return CARD.capacity - CARD.in_use, CARD.capacity


def hpu_inference_set_env() -> None:
    """It tunes the graph compiler, and changes no result."""


def hpu_initialize(model: Any = None, *args: Any, **more: Any) -> None:
    """It marks weights as constants for the graph compiler."""


@contextlib.contextmanager
def env_setting(name: str, value: Any) -> Iterator[None]:
    """A card launches nothing while it only compiles, and its results are garbage."""
    if name != "PT_COMPILE_ONLY_MODE":
        raise NotEmulated(f"the setting {name}")
    before, CARD.only_compiles = CARD.only_compiles, bool(value)
    try:
        yield
    finally:
        CARD.only_compiles = before


def get_pt_compile_only_mode() -> bool:
    return CARD.only_compiles
