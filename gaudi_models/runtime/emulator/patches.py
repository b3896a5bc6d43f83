"""What loading the plugin changes in torch itself."""

import os
from typing import Any

import torch
from torch import nn

from gaudi_models.devices.mode import SHARING_VARIABLE
from gaudi_models.runtime.emulator.card import CARD

_shared: dict[int, nn.Parameter] = {}
_get_attribute = nn.Module.__getattr__


def patch_torch() -> None:
    torch.Generator = Generator  # type: ignore[misc]
    torch.autograd.profiler.profile = _Profile  # type: ignore[misc]
    if CARD.lazy and os.environ.get(SHARING_VARIABLE, "1") != "0":
        nn.Module.__getattr__ = _keeping_parameters  # type: ignore[method-assign]


def _keeping_parameters(self: nn.Module, name: str) -> Any:
    """The bridge's weight sharing never lets go of a parameter that was read."""
    if isinstance(found := _get_attribute(self, name), nn.Parameter):
        _shared[id(found)] = found
    return found


class _Profile(torch.autograd.profiler.profile):
    def export_chrome_trace(self, path: str) -> None:  # type: ignore[override]
        """It takes the path alone, whatever torch's own takes."""
        super().export_chrome_trace(path)


class _AsTorchsOwn(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, torch._C.Generator)


class Generator(metaclass=_AsTorchsOwn):
    """It takes the place of torch's. The host draws for the card."""

    def __new__(cls, device: Any = "cpu") -> Any:
        return torch._C.Generator("cpu" if str(device).startswith("hpu") else device)
