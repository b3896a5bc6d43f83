"""The FP8 and 4-bit kernels."""

from typing import Any

import torch
from torch import Tensor

from gaudi_models.runtime.emulator.card import CARD, require

FP8 = torch.float8_e4m3fn
_WIDE = (torch.float32, torch.bfloat16)


def _largest() -> float:
    return 240.0 if CARD.name == "GAUDI2" else 448.0


def narrow(x: Tensor) -> Tensor:
    return x.clamp(-_largest(), _largest()).to(FP8)


def widen(x: Tensor) -> Tensor:
    """Gaudi 2 spends the top exponent on Inf and NaN, so what the host rounded to more than 240 is lost."""
    values = x.float()
    return values.masked_fill(values.abs() > _largest(), torch.nan)


def _or_one(scale: Tensor | None) -> Any:
    return 1.0 if scale is None else scale.float()


def cast_to_fp8(
    x: Tensor,
    scale: Tensor | None = None,
    stochastic: bool = False,
    is_amax: bool = False,
    dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    require(
        "cast_to_fp8_v2",
        (x.dtype in _WIDE, "the input must be fp32 or bf16"),
        (dtype == FP8 and not stochastic, "only E4M3, rounded to the nearest, is emulated"),
    )
    return narrow(x.float() * _or_one(scale)).contiguous(), x.abs().amax().float() if is_amax else torch.empty(0)


def cast_from_fp8(x: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    require("cast_from_fp8", (x.dtype == FP8, "the input must be FP8"), (dtype in _WIDE, "it gives fp32 or bf16"))
    return (widen(x) * _or_one(scale)).to(dtype).contiguous()


def gemm(
    a: Tensor,
    a_transposed: bool,
    b: Tensor,
    b_transposed: bool,
    addend: Tensor | None,
    dtype: torch.dtype,
    a_scale: Tensor | None = None,
    b_scale: Tensor | None = None,
    bias: Tensor | None = None,
    accumulate: bool = False,
) -> Tensor:
    require(
        "fp8_gemm_v2",
        (a.dtype == b.dtype == FP8, "both factors must be FP8"),
        (dtype in _WIDE, "only fp32 and bf16 results are emulated"),
        (bias is None or bias.dtype == dtype, "the bias must have the result's dtype"),
        (addend is not None or not accumulate, "accumulate needs D"),
    )
    product = widen(a.mT if a_transposed else a) @ widen(b.mT if b_transposed else b)
    product = product * _or_one(a_scale) * _or_one(b_scale) + (0 if bias is None else bias)
    return (product + addend if accumulate and addend is not None else product).to(dtype).contiguous()


def gemm_result(a: Tensor, a_transposed: bool, b: Tensor, b_transposed: bool, _: Any, dtype: Any, *rest: Any) -> Tensor:
    return (a.mT if a_transposed else a).to(dtype) @ (b.mT if b_transposed else b).to(dtype)


def convert_from_uint4(words: Tensor, scales: Tensor, zeros: Tensor | None, dtype: torch.dtype) -> Tensor:
    require(
        "convert_from_uint4",
        (words.dtype == torch.int32 and words.dim() == 2, "the input must be int32 [in, out / 8]"),
        (dtype in _WIDE and scales.dtype == dtype, "the scales must have the result's dtype, fp32 or bf16"),
        (scales.shape[1:] == (8 * words.shape[-1],), "the scales must be [groups, out]"),
        (len(words) % len(scales) == 0, "the groups must be equally large"),
        (zeros is None or zeros.shape == (len(scales), words.shape[-1]), "the zeros must be [groups, out / 8]"),
    )

    def values(packed: Tensor) -> Tensor:
        return torch.stack([(packed >> 4 * place) & 15 for place in range(8)], -1).flatten(1)

    group = torch.arange(len(words)) // (len(words) // len(scales))
    return (values(words) - (0 if zeros is None else values(zeros)[group])).to(dtype) * scales[group]
