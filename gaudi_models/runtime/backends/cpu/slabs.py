"""4-bit weights in the layout of the CPU's own kernel, which reads them once, in order. A slab is 16 outputs."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from gaudi_models.runtime.backends.packed import Codes, fields, words

_SLAB = 16
_DEQUANTIZED_AT_ONCE = 2**21  # weights
_ZERO = 255  # These bits of a grid are its zero. The rest are an fp32 scale, and hold any 16-bit one exactly.


@dataclass(frozen=True)
class SlabWeight:
    codes: Tensor  # int32 [slabs, in / 8, 16], each with eight neighbouring inputs, the first in its lowest bits
    grids: Tensor  # int32 [slabs, blocks, 16]

    @classmethod
    def of(cls, weight: Codes) -> "SlabWeight | None":
        """None if the kernel cannot take this weight."""
        if weight.bits != 4 or weight.zeros is None or weight.block_size % 8:
            return None
        codes, zeros, scales = weight.widened(_SLAB)
        grids = scales.contiguous().view(torch.int32) & ~_ZERO | zeros
        return cls(*(each.unflatten(0, (-1, _SLAB)).mT.contiguous() for each in (words(codes.T, 4), grids.T)))

    @property
    def shape(self) -> tuple[int, int]:
        """Outputs and inputs."""
        return len(self.codes) * _SLAB, self.codes.shape[1] * 8

    @property
    def block_size(self) -> int:
        return self.shape[1] // self.grids.shape[1]

    def multiply(self, x: Tensor, linear: Callable[..., Tensor]) -> Tensor:
        step = max(1, _DEQUANTIZED_AT_ONCE // (_SLAB * self.shape[1]))
        parts = map(_dequantized, self.codes.split(step), self.grids.split(step))
        return torch.cat([linear(x, part.to(x.dtype)) for part in parts], -1)

    def tensors(self) -> dict[str, Tensor]:
        return {"qweight": self.codes, "grids": self.grids}


def _dequantized(codes: Tensor, grids: Tensor) -> Tensor:
    """fp32 [out, in]."""
    grids = grids.mT.flatten(0, 1)[..., None]  # [out, blocks, 1]
    values = fields(codes.mT.flatten(0, 1), 4).view(*grids.shape[:2], -1) - (grids & _ZERO)
    return (values * (grids & ~_ZERO).view(torch.float32)).flatten(1)
