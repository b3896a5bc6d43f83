"""The fused RoPE, RMSNorm and experts."""

import enum
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gaudi_models.runtime.emulator.card import CARD, require
from gaudi_models.runtime.emulator.gradients import differentiable

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"silu": F.silu, "gelu": F.gelu, "relu": F.relu}


class RotaryPosEmbeddingMode(enum.Enum):
    BLOCKWISE = 0
    PAIRWISE = 1


class RotaryPosEmbeddingHelperV2:
    @staticmethod
    def apply(p: Tensor, cos: Tensor, sin: Tensor, position_ids: Tensor, /) -> Tensor:
        return apply_rotary_pos_emb(p, cos, sin, position_ids)


def apply_rotary_pos_emb(
    p: Tensor,
    cos: Tensor,
    sin: Tensor,
    position_ids: Tensor | None = None,
    offset: int = 0,
    mode: RotaryPosEmbeddingMode = RotaryPosEmbeddingMode.BLOCKWISE,
    /,
) -> Tensor:
    dtype = torch.float32 if torch.float32 in (p.dtype, cos.dtype, sin.dtype) else p.dtype
    tensors = p.to(dtype), sin.to(dtype), cos.to(dtype), position_ids
    return differentiable(torch.ops.hpu.rotary_pos_embedding, rotate, *tensors, offset, mode.value)


def rotate(x: Tensor, sin: Tensor, cos: Tensor, positions: Tensor | None, offset: int, mode: int) -> Tensor:
    require(
        "rotary_pos_embedding",
        (x.dtype == sin.dtype == cos.dtype, "the input and the tables must have one dtype"),
        (cos.shape == sin.shape and cos.shape[-1] == x.shape[-1], "the tables must be as wide as a head"),
        (offset == 0, "an offset is not emulated"),
    )
    if positions is not None:
        require(
            "rotary_pos_embedding",
            (x.dim() == 4 and cos.dim() == 4 and cos.shape[:2] == (1, 1), "x must be [B,H,S,D], the tables [1,1,N,D]"),
            (positions.dtype == torch.int64, "positions must be int64"),
            (positions.shape in ((x.shape[0], x.shape[2]), (1, x.shape[2])), "positions must be [B,S]"),
            (0 <= int(positions.min()) <= int(positions.max()) < cos.shape[2], "a position is outside the table"),
        )
        cos, sin = cos[0, 0][positions][:, None], sin[0, 0][positions][:, None]
    if mode == RotaryPosEmbeddingMode.PAIRWISE.value:
        turned = torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)
    else:
        turned = torch.cat((-x[..., x.shape[-1] // 2 :], x[..., : x.shape[-1] // 2]), -1)
    return (x * cos + turned * sin).contiguous()


class FusedRMSNorm:
    @staticmethod
    def apply(
        x: Tensor, gamma: Tensor, eps: float, use_stages: bool = True, bwd_mode: int = 0, fast_math: bool = False, /
    ) -> Tensor:
        require(
            "FusedRMSNorm",
            (3 - CARD.guest <= x.dim() <= 5, "only inputs of 3 to 5 dimensions are tested on the card"),
            (gamma.shape == x.shape[-1:], "gamma must be 1-D and as wide as the input"),
        )
        if x.dtype != gamma.dtype:
            x, gamma = x.float(), gamma.float()
        return differentiable(torch.ops.hpu.emulated_rms_norm, rms_norm, x, gamma, eps)


def rms_norm(x: Tensor, gamma: Tensor, eps: float) -> Tensor:
    wide = x.float()
    return ((wide / (wide.square().mean(-1, keepdim=True) + eps).sqrt()).to(x.dtype) * gamma).contiguous()


def experts(
    x: Tensor,
    routing: Tensor,
    shares: Tensor,
    gates: list[Tensor],
    ups: list[Tensor],
    downs: list[Tensor],
    linear_layout: bool,
    activation: str,
    first: int,
    last: int,
) -> Tensor:
    if not CARD.lazy and CARD.release_number < (1, 20):
        first, last = 0, len(gates) - 1  # ignored there
    require(
        "mixture_of_experts",
        (x.dim() == 2, "hidden states must be [tokens, hidden]"),
        (routing.dtype == torch.int64, "the routing table must be int64"),
        (routing.dim() == 2 and routing.shape == shares.shape and len(routing) == len(x), "routing must be [tokens,k]"),
        (all(each.dtype == x.dtype for each in (shares, *gates, *ups, *downs)), "all weights must have x's dtype"),
        (len(gates) == len(ups) == len(downs) == last - first + 1, "experts_max is inclusive: one tensor an expert"),
        (activation in _ACTIVATIONS, f"there is no activation {activation!r}"),
    )
    out = torch.zeros(x.shape)
    for expert in routing.unique().tolist():
        if first <= expert <= last:
            tokens, choice = (routing == expert).nonzero(as_tuple=True)
            gate, up, down = (w[expert - first].T if linear_layout else w[expert - first] for w in (gates, ups, downs))
            rows = x[tokens]
            result = (_ACTIVATIONS[activation](rows @ gate) * (rows @ up)) @ down
            out.index_add_(0, tokens, (result * shares[tokens, choice, None]).float())
    return out.to(x.dtype)


def experts_with_fused_weights(
    x: Tensor, routing: Tensor, shares: Tensor, both: list[Tensor], downs: list[Tensor], linear_layout: bool, *rest: Any
) -> Tensor:
    gates, ups = zip(*(weight.chunk(2, 0 if linear_layout else 1) for weight in both), strict=True)
    return experts(x, routing, shares, list(gates), list(ups), downs, linear_layout, *rest)
