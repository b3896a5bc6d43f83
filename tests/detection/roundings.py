"""Healthy ways to round that are not this CPU's own. Each is entered as a fault is, and must turn no case red."""

from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode

from gaudi_models.runtime.backends.cpu.backend import CpuBackend
from gaudi_models.runtime.models.decoder import Decoder


class _OneBitFewer(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        if getattr(out, "dtype", None) == torch.bfloat16 and not any(_share_memory(out, each) for each in args):
            bits = out.view(torch.int16)
            # A last bit that is set makes a tie, which goes to the even neighbour.
            bits.copy_((bits + (bits >> 1 & 1)) & -2)
        return out


def _share_memory(one, other):
    return isinstance(other, torch.Tensor) and one.untyped_storage().data_ptr() == other.untyped_storage().data_ptr()


def twice_the_noise():
    """Every result in bf16 loses its last bit, so each rounding errs at least twice as far. The weights keep theirs."""
    forward = Decoder.forward

    def rounded(*args, **keywords):
        with _OneBitFewer():
            return forward(*args, **keywords)

    return patch.object(Decoder, "forward", rounded)


def products_in_eight_parts():
    """The parts are interleaved and summed as a tree, unlike those that the reference tries."""

    def linear(self, x, weight, bias=None):
        parts = [(x[..., start::8].float() @ weight[:, start::8].float().T).to(x.dtype) for start in range(8)]
        while len(parts) > 1:
            parts = [one + other for one, other in zip(parts[::2], parts[1::2], strict=True)]
        return parts[0] if bias is None else parts[0] + bias

    return patch.object(CpuBackend, "linear", linear)
