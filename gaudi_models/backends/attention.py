"""Attention in plain torch. Queries are [B, H, T, D]; keys and values are [B, Hkv, S, D]."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

LONGEST_UNTILED = 2048  # tokens; a longer prefill makes no square mask or score matrix


@dataclass(frozen=True)
class Visibility:
    """Which keys each query sees."""

    span: Tensor  # [S], the slots attended over
    padding: Tensor  # [B], left padding of each row
    mask: Tensor | None  # [B, 1, T, S], True to attend; None: causal after the padding, and T == S
    tiled: bool = False  # too long for one mask, so each tile of queries gets its own
    window: int | None = None  # of those masks
    gathered: bool = False  # the span is a window of the cache, and not its start


def mask_of(queries: Tensor, keys: Tensor, padding: Tensor, window: int | None) -> Tensor:
    """From slots [T] and [S]."""
    ahead = queries[:, None]
    seen = ahead >= keys if window is None else (ahead >= keys) & (ahead - window < keys)
    # A padding token sees itself: kernels turn a wholly masked row into NaN.
    return ((seen & (keys >= padding[:, None, None])) | (ahead == keys))[:, None]


def eager_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float, fp32: bool) -> Tensor:
    batch, heads, length, head_dim = q.shape
    kv_heads = k.shape[1]
    # Qwen2's scores pass 2,000, where bf16 values are 8 apart: the product itself must be fp32.
    if fp32:
        q, k = q.float(), k.float()
    grouped = q.reshape(batch, kv_heads, -1, head_dim)  # heads that share a key share one matmul
    weights = masked_softmax((grouped @ k.transpose(2, 3)).view(batch, heads, length, -1) * scale, mask).to(v.dtype)
    return (weights.view(batch, kv_heads, -1, k.shape[2]) @ v).view(batch, heads, length, head_dim)


def masked_softmax(scores: Tensor, mask: Tensor) -> Tensor:
    return scores.masked_fill(~mask, torch.finfo(scores.dtype).min).softmax(-1)


def masked_sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float) -> Tensor:
    batch, heads, length, head_dim = q.shape
    if length == 1:
        # Heads that share a key pose as several queries, so the cache is read once and not copied.
        grouped = q.reshape(batch, k.shape[1], -1, head_dim)
        return F.scaled_dot_product_attention(grouped, k, v, mask, scale=scale).reshape(q.shape)
    return F.scaled_dot_product_attention(q, _repeat(k, heads), _repeat(v, heads), mask, scale=scale)


def causal_sdpa(q: Tensor, k: Tensor, v: Tensor, visibility: Visibility, scale: float) -> Tensor:
    def kernel(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        heads = q.shape[1]
        return F.scaled_dot_product_attention(q, _repeat(k, heads), _repeat(v, heads), is_causal=True, scale=scale)

    return with_padding_last(kernel, q, k, v, visibility)


def with_padding_last(kernel: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, visibility: Visibility) -> Tensor:
    """A causal kernel takes no mask, so each row is rotated until its padding comes last."""
    slots, padding, length = visibility.span, visibility.padding[:, None], q.shape[2]
    there, back = (slots + padding) % length, (slots - padding + length) % length
    return _reorder(kernel(_reorder(q, there), _reorder(k, there), _reorder(v, there)), back)


def _reorder(states: Tensor, order: Tensor) -> Tensor:
    return states.gather(2, order.long()[:, None, :, None].expand_as(states))


def _repeat(states: Tensor, heads: int) -> Tensor:
    # Not enable_gqa: together with a mask, CUDA then falls back to its slowest kernel.
    batch, kv_heads, length, head_dim = states.shape
    return states[:, :, None].expand(-1, -1, heads // kv_heads, -1, -1).reshape(batch, heads, length, head_dim)
