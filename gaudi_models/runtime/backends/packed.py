"""Integer weights of 4 or 8 bits, which stay packed on the device. A weight is (code - zero) * scale."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from gaudi_models.runtime.backends.fp8 import FP8

E2M1 = [sign * value for sign in (1, -1) for value in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]  # by code


@dataclass(frozen=True)
class Codes:
    """On the host, unpacked. Each block of consecutive inputs has one zero and one scale for each output."""

    codes: Tensor  # uint8 [in, out]
    zeros: Tensor | None  # uint8 [blocks, out]; None: the codes are floats, E4M3 or E2M1
    scales: Tensor  # fp32 [blocks, out]
    bits: int

    @property
    def block_size(self) -> int:
        return len(self.codes) // len(self.scales)

    @property
    def is_fp8(self) -> bool:
        return self.zeros is None and self.bits == 8

    def dequantized(self) -> Tensor:
        """fp32 [in, out]."""
        codes = self.codes.unflatten(0, (len(self.scales), -1))
        if self.zeros is not None:
            values = codes.float() - self.zeros[:, None]
        else:
            values = codes.view(FP8).float() if self.is_fp8 else torch.tensor(E2M1)[codes.long()]
        return (values * self.scales[:, None]).flatten(0, 1)

    def widened(self, multiple: int) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the codes, zeros and scales, with outputs of weight zero added up to a multiple."""
        assert self.zeros is not None
        more = (0, -self.codes.shape[1] % multiple)
        return F.pad(self.codes, more), F.pad(self.zeros, more), F.pad(self.scales, more)


@dataclass(frozen=True)
class PackedWeight:
    """In the layout of Gaudi's kernel: an int32 holds neighbouring outputs, the first in its lowest bits."""

    codes: Tensor  # [in, words]
    zeros: Tensor  # [blocks, words]
    scales: Tensor  # [blocks, out]
    bits: int

    @classmethod
    def of(cls, weight: Codes, dtype: torch.dtype, device: torch.device) -> "PackedWeight":
        *unpacked, scales = weight.widened(8)
        codes, zeros = (words(each, weight.bits).to(device) for each in unpacked)
        return cls(codes, zeros, scales.to(dtype).contiguous().to(device), weight.bits)

    def dequantized(self) -> Tensor:
        """[in, out]."""
        codes, zeros = (fields(each, self.bits).to(self.scales.dtype) for each in (self.codes, self.zeros))
        return ((codes.view(len(zeros), -1, codes.shape[1]) - zeros[:, None]) * self.scales[:, None]).flatten(0, 1)

    def multiply(self, x: Tensor, linear: Callable[..., Tensor]) -> Tensor:
        return linear(x, self.dequantized().T)

    def tensors(self) -> dict[str, Tensor]:
        return {"qweight": self.codes, "qzeros": self.zeros, "scales": self.scales}


def paired(codes: Tensor) -> Tensor:
    """Packs each row's 4-bit neighbours into bytes, the first in the low bits."""
    return codes[:, ::2] | (codes[:, 1::2] << 4)


def words(codes: Tensor, bits: int) -> Tensor:
    """Packs each row's neighbours into int32, the first in the lowest bits."""
    return (paired(codes) if bits == 4 else codes).contiguous().view(torch.int32)


def fields(packed: Tensor, bits: int) -> Tensor:
    """Undoes `words`."""
    shifts = torch.arange(0, 32, bits, dtype=torch.int32, device=packed.device)
    return ((packed[..., None] >> shifts) & (2**bits - 1)).flatten(1)
