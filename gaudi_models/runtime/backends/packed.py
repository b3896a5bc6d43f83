"""Weights of 4 or 8 bits, which stay packed on the device. A weight is (code - zero) * scale."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Codes:
    """On the host, unpacked. Each block of consecutive inputs has one zero and one scale for each output."""

    codes: Tensor  # uint8 [in, out]
    zeros: Tensor  # uint8 [blocks, out]
    scales: Tensor  # fp32 [blocks, out]
    bits: int

    @property
    def block_size(self) -> int:
        return len(self.codes) // len(self.scales)

    def widened(self, multiple: int) -> "Codes":
        """With outputs of weight zero added, up to a multiple."""
        more = (0, -self.codes.shape[1] % multiple)
        return Codes(F.pad(self.codes, more), F.pad(self.zeros, more), F.pad(self.scales, more), self.bits)


@dataclass(frozen=True)
class PackedWeight:
    """In the layout of Gaudi's kernel: an int32 holds neighbouring outputs, the first in its lowest bits."""

    codes: Tensor  # [in, words]
    zeros: Tensor  # [blocks, words]
    scales: Tensor  # [blocks, out]
    bits: int

    @classmethod
    def of(cls, weight: Codes, dtype: torch.dtype, device: torch.device) -> "PackedWeight":
        weight = weight.widened(8)
        codes, zeros = (_words(each, weight.bits).to(device) for each in (weight.codes, weight.zeros))
        return cls(codes, zeros, weight.scales.to(dtype).to(device), weight.bits)

    def dequantized(self) -> Tensor:
        """[in, out]."""
        codes, zeros = (_fields(each, self.bits).to(self.scales.dtype) for each in (self.codes, self.zeros))
        return ((codes.view(len(zeros), -1, codes.shape[1]) - zeros[:, None]) * self.scales[:, None]).flatten(0, 1)

    def multiply(self, x: Tensor, linear: Callable[..., Tensor]) -> Tensor:
        return linear(x, self.dequantized().T)

    def tensors(self) -> dict[str, Tensor]:
        return {"qweight": self.codes, "qzeros": self.zeros, "scales": self.scales}


def _words(codes: Tensor, bits: int) -> Tensor:
    pairs = codes[:, ::2] | (codes[:, 1::2] << 4) if bits == 4 else codes
    return pairs.contiguous().view(torch.int32)


def _fields(words: Tensor, bits: int) -> Tensor:
    shifts = torch.arange(0, 32, bits, dtype=torch.int32, device=words.device)
    return ((words[..., None] >> shifts) & (2**bits - 1)).flatten(1)
