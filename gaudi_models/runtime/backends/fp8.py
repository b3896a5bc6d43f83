"""FP8 (E4M3) in plain torch. A tensor stands for its values times its scale."""

from typing import NamedTuple

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
_SCALED_MM_MULTIPLE = 16


class Scaled(NamedTuple):
    values: Tensor  # FP8
    scale: Tensor  # fp32: one number, or for a weight one for each output


def rounded(x: Tensor, scale: Tensor, limit: float) -> Tensor:
    """Saturates, as the cards do. torch's own cast may give NaN."""
    return (x.float() / scale).clamp(-limit, limit).to(FP8)


def fits_scaled_mm(weight: Tensor) -> bool:
    return all(size % _SCALED_MM_MULTIPLE == 0 for size in weight.shape)


def scaled_mm_linear(x: Scaled, weight: Scaled, dtype: torch.dtype) -> Tensor:
    """By torch's FP8 matmul. Its scales by channel differ between GPUs, so those are applied afterwards."""
    rows, by_channel = x.values.reshape(-1, x.values.shape[-1]), weight.scale.dim() > 0
    scale = torch.ones_like(x.scale) if by_channel else weight.scale
    out = torch._scaled_mm(rows, weight.values.T, x.scale, scale, out_dtype=dtype)
    return (out * weight.scale if by_channel else out).to(dtype).view(*x.values.shape[:-1], -1)
