"""torch's int4 matmul, on a CPU or a GPU. It serves few rows; for many, the same bytes are dequantised.

Its layout is private, and differs between processors. So the layout is read off torch's own packer.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from gaudi_models.runtime.backends.packed import Codes

_SLAB = 64  # outputs; every layout repeats from one slab to the next
_BLOCK_SIZES = (32, 64, 128, 256)
_MIDDLE = 8  # the kernel computes (code - 8) * scale + offset
_CUDA_TILES = 2
_DEQUANTIZED_AT_ONCE = {"cpu": 2**21, "cuda": 2**27}  # weights


@dataclass(frozen=True)
class Int4Weight:
    packed: Tensor
    scales_and_offsets: Tensor  # bf16 [blocks, out, 2]
    places: Tensor  # [SLAB * in], where each of a slab's codes lies among its half-bytes
    block_size: int
    most_rows: int  # that the kernel serves

    @classmethod
    def of(cls, weight: Codes, device: torch.device, most_rows: int) -> "Int4Weight | None":
        """None if the kernel cannot take this weight."""
        if weight.bits != 4 or weight.block_size not in _BLOCK_SIZES:
            return None
        if (places := _places(len(weight.codes), device)) is None:
            return None
        codes, zeros, scales = weight.widened(_SLAB)
        both = torch.stack([scales.bfloat16(), (_MIDDLE - zeros.bfloat16()) * scales.bfloat16()], -1).contiguous()
        return cls(_pack(codes.T, device), both.to(device), places, weight.block_size, most_rows)

    def multiply(self, x: Tensor, linear: Callable[..., Tensor]) -> Tensor:
        if x.shape[:-1].numel() <= self.most_rows:
            return self._by_kernel(x)
        outputs = self.scales_and_offsets.shape[1]
        step = max(1, _DEQUANTIZED_AT_ONCE[x.device.type] // len(self.places)) * _SLAB
        step = outputs if torch.compiler.is_compiling() else step
        return torch.cat([linear(x, self._dequantized(start, start + step)) for start in range(0, outputs, step)], -1)

    def tensors(self) -> dict[str, Tensor]:
        return {"qweight": self.packed, "scales_and_offsets": self.scales_and_offsets}

    def _by_kernel(self, x: Tensor) -> Tensor:
        kernel = torch.ops.aten._weight_int4pack_mm if x.is_cuda else torch.ops.aten._weight_int4pack_mm_for_cpu
        rows = x.reshape(-1, x.shape[-1]).contiguous()
        return kernel(rows, self.packed, self.block_size, self.scales_and_offsets).view(*x.shape[:-1], -1)

    def _dequantized(self, start: int, stop: int) -> Tensor:
        """These outputs, as [out, in]."""
        scales, offsets = self.scales_and_offsets[:, start:stop].transpose(0, 1).float().split(1, -1)
        slabs = _slabs(self.packed, len(self.places))[start // _SLAB : stop // _SLAB]
        codes = _halves(slabs).index_select(1, self.places).view(*scales.shape[:2], self.block_size)
        return torch.addcmul(offsets - _MIDDLE * scales, codes.float(), scales).flatten(1).bfloat16()


def _pack(codes: Tensor, device: torch.device) -> Tensor:
    """From uint8 [out, in]."""
    if device.type == "cpu":
        return torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes.contiguous().int(), 1)
    pairs = (codes[:, ::2] << 4) | codes[:, 1::2]
    return torch.ops.aten._convert_weight_to_int4pack(pairs.contiguous().to(device), _CUDA_TILES)


def _slabs(packed: Tensor, codes_in_a_slab: int) -> Tensor:
    return packed.view(torch.uint8).view(-1, codes_in_a_slab // 2)


def _halves(slabs: Tensor) -> Tensor:
    return torch.cat([slabs & 15, slabs >> 4], 1)


@functools.cache
def _places(inputs: int, device: torch.device) -> Tensor | None:
    """Packs the number of each code of two slabs, one hexadecimal digit at a time, and sees where it lands."""
    count = _SLAB * inputs
    numbers = torch.arange(2 * count).view(2 * _SLAB, inputs)
    landed = torch.zeros(2, count, dtype=torch.int64)
    for shift in range(0, (2 * count).bit_length(), 4):
        packed = _pack(((numbers >> shift) & 15).to(torch.uint8), device)
        if packed.nbytes != count:
            return None
        landed |= _halves(_slabs(packed, count)).cpu().long() << shift
    places = landed[0].argsort()
    return places.int().to(device) if landed[:, places].flatten().equal(numbers.flatten()) else None
