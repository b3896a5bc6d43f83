"""Weights that are small floats times a scale for each block of inputs. They stay packed on the device."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from gaudi_models.runtime.backends.fp8 import FP8
from gaudi_models.runtime.backends.packed import E2M1, Codes, paired

_ALL = slice(None)


@dataclass(frozen=True)
class Fp8Weight:
    values: Tensor  # [out, in]
    scales: Tensor  # fp32 [out, blocks]

    @classmethod
    def of(cls, weight: Codes, largest: float, device: torch.device) -> "Fp8Weight":
        """A block with a value over the device's `largest` is halved, and its scale is doubled.

        Halving rounds only the very least values, so no other block is touched.
        """
        scales = weight.scales.T.clone(memory_format=torch.contiguous_format)
        codes = weight.codes.T.clone(memory_format=torch.contiguous_format)
        blocks = codes.view(*scales.shape, -1)
        too_large = (blocks & 0x7F).amax(-1).view(FP8).float() > largest  # Without a sign, codes sort as values do.
        blocks[too_large] = (blocks[too_large].view(FP8).float() / 2).to(FP8).view(torch.uint8)
        scales[too_large] *= 2
        return cls(codes.view(FP8).to(device), scales.to(device))

    def dequantized(self, widen: Callable[[Tensor], Tensor], outputs: slice = _ALL) -> Tensor:
        """fp32 [out, in]."""
        return _by_block(widen(self.values[outputs]), self.scales[outputs])

    def tensors(self) -> dict[str, Tensor]:
        return {"weight": self.values, "scales": self.scales}


@dataclass(frozen=True)
class Fp4Weight:
    pairs: Tensor  # uint8 [out, in / 2], the first in the low bits
    scales: Tensor  # [out, blocks]: powers of two, which bf16 holds exactly
    table: Tensor  # [256, 2], the values of each pair

    @classmethod
    def of(cls, weight: Codes, device: torch.device) -> "Fp4Weight":
        values = torch.tensor(E2M1, dtype=torch.bfloat16)
        pairs, scales = paired(weight.codes.T), weight.scales.T.bfloat16()
        table = torch.stack([values.repeat(16), values.repeat_interleave(16)], 1)
        return cls(*(each.contiguous().to(device) for each in (pairs, scales, table)))

    def dequantized(self, widen: Callable[[Tensor], Tensor], outputs: slice = _ALL) -> Tensor:
        """bf16 [out, in], which holds each value exactly. The table does without `widen`."""
        return _by_block(F.embedding(self.pairs[outputs].int(), self.table).flatten(1), self.scales[outputs])

    def tensors(self) -> dict[str, Tensor]:
        return {"weight": self.pairs, "scales": self.scales}


def _by_block(values: Tensor, scales: Tensor) -> Tensor:
    return (values.view(*scales.shape, -1) * scales[..., None]).flatten(1)
