"""From tensors to the calls of kernels.cpp. Each function returns None for tensors that its kernel cannot take."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gaudi_models.runtime.backends.attention import Scoring
from gaudi_models.runtime.backends.cpu.library import DTYPES, Call
from gaudi_models.runtime.backends.cpu.slabs import SlabWeight

MOST_ROWS = 32  # With more, a matmul library is faster.
_MOST_SLAB_ROWS = 128  # With more, it pays to dequantise for that library.


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Call | None:
    rows, (outputs, inputs) = x.shape[:-1].numel(), weight.shape
    if rows > MOST_ROWS or x.shape[-1] != inputs or not _are_plain(x, weight):
        return None
    if bias is not None and not (_are_plain(x, bias) and bias.shape == (outputs,)):
        return None
    return Call("linear", x.new_empty(*x.shape[:-1], outputs), x, weight, bias, rows, inputs, outputs)


def slab_linear(x: Tensor, weight: SlabWeight) -> Call | None:
    rows, (outputs, inputs) = x.shape[:-1].numel(), weight.shape
    if rows > _MOST_SLAB_ROWS or x.shape[-1] != inputs or not _are_plain(x):
        return None
    out = x.new_empty(*x.shape[:-1], outputs)
    return Call("slab_linear", out, x, weight.codes, weight.grids, rows, inputs, outputs, weight.block_size)


def rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float) -> Call | None:
    if x.shape[-1:] != weight.shape or not _are_plain(x, weight):
        return None
    return Call(
        "rms_norm", x.new_empty(x.shape), x, weight, x.shape[:-1].numel(), len(weight), float(eps), float(offset)
    )


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Call | None:
    batch, heads, length, width = x.shape
    are_angles = cos.shape == sin.shape == (batch, 1, 1, width) and cos.dtype == torch.float32 and _are_plain(cos, sin)
    if length > 1 or width % 2 or not are_angles or not _are_heads(x):
        return None
    return Call("rotate", x.new_empty(x.shape), *_heads(x), cos, sin, batch, heads, width)


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scoring: Scoring) -> Call | None:
    (batch, heads, length, width), (kv_heads, span) = q.shape, k.shape[1:3]
    fits = k.shape == v.shape == (batch, kv_heads, span, width) and not heads % kv_heads and _are_heads(q, k, v)
    is_a_mask = mask.shape == (batch, 1, 1, span) and mask.dtype == torch.bool and mask.is_contiguous()
    if length > 1 or not (fits and is_a_mask and scoring.is_fusable) or scoring.dropout:
        return None
    sizes = batch, heads, kv_heads, span, width
    return Call("attend", q.new_empty(q.shape), *_heads(q), *_heads(k), *_heads(v), mask, *sizes, float(scoring.scale))


def _write_slot(cache: Tensor, dim: int, slot: Tensor, states: Tensor) -> Call | None:
    if not (cache.dim() == 4 and dim == 2 and slot.shape == (1,) and slot.dtype == torch.int64):
        return None
    batch, heads, capacity, width = cache.shape
    if states.shape != (batch, heads, 1, width) or not _are_heads(cache, states):
        return None
    return Call("write_slot", cache, *cache.stride()[:2], *_heads(states), slot, batch, heads, capacity, width)


def _elementwise(kernel: str, *inputs: Any) -> Call | None:
    first, second = inputs[0], inputs[-1]
    if not (isinstance(second, Tensor) and first.shape == second.shape and _are_plain(first, second)):
        return None
    return Call(kernel, first.new_empty(first.shape), first, second, first.numel())


# The ops that a layer calls without asking its backend.
OF_TORCH: dict[Any, Callable[..., Call | None]] = {
    torch.ops.aten.add.Tensor: partial(_elementwise, "add"),
    torch.ops.aten.mul.Tensor: partial(_elementwise, "mul"),
    torch.ops.aten.silu.default: partial(_elementwise, "silu"),
    torch.ops.aten.index_copy_.default: _write_slot,
}


def _are_plain(*tensors: Tensor) -> bool:
    return all(each.dtype == tensors[0].dtype in DTYPES and each.is_contiguous() for each in tensors)


def _are_heads(*tensors: Tensor) -> bool:
    """Each is [B, H, T, D], and a head's values lie together."""
    return all(
        each.dtype == tensors[0].dtype in DTYPES
        and each.stride(3) == 1
        and (each.shape[2] == 1 or each.stride(2) == each.shape[3])
        for each in tensors
    )


def _heads(states: Tensor) -> tuple[Tensor, int, int]:
    return states, states.stride(0), states.stride(1)
