"""Attention in plain torch. Queries are [B, H, T, D]; keys and values are [B, Hkv, S, D]."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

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

    def of_rows(self, rows: slice) -> "Visibility":
        mask = None if self.mask is None else self.mask[rows]
        return Visibility(self.span, self.padding[rows], mask, self.tiled, self.window, self.gathered)


class Scoring(NamedTuple):
    """From the product of a query and a key to the key's weight."""

    scale: float
    cap: float | None = None
    dropout: float = 0.0
    sinks: Tensor | None = None  # [H]: one more score for each query, whose weight goes to no key

    @property
    def is_fusable(self) -> bool:
        """No fused kernel has a cap. Only one of Gaudi's has sinks, and the others drop them with no error."""
        return not self.cap and self.sinks is None

    def scores(self, products: Tensor) -> Tensor:
        return soft_capped(products * self.scale, self.cap)


def soft_capped(x: Tensor, cap: float | None) -> Tensor:
    return x if cap is None else (x / cap).tanh() * cap


def mask_of(queries: Tensor, keys: Tensor, padding: Tensor, window: int | None) -> Tensor:
    """From slots [T] and [S]."""
    ahead = queries[:, None]
    seen = ahead >= keys if window is None else (ahead >= keys) & (ahead - window < keys)
    # A padding token sees itself: kernels turn a wholly masked row into NaN.
    return ((seen & (keys >= padding[:, None, None])) | (ahead == keys))[:, None]


def attention_weights(q: Tensor, k: Tensor, mask: Tensor, scoring: Scoring, fp32: bool = True) -> Tensor:
    """[B, H, T, S], before any dropout."""
    batch, heads, length, head_dim = q.shape
    # Qwen2's scores pass 2,000, where bf16 values are 8 apart: the product itself must be fp32.
    if fp32:
        q, k = q.float(), k.float()
    grouped = q.reshape(batch, k.shape[1], -1, head_dim)  # heads that share a key share one matmul
    scores = scoring.scores((grouped @ k.transpose(2, 3)).view(batch, heads, length, -1))
    return masked_softmax(scores, mask, scoring.sinks)


def eager_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scoring: Scoring, fp32: bool) -> Tensor:
    weights = attention_weights(q, k, mask, scoring, fp32).to(v.dtype)
    weights = F.dropout(weights, scoring.dropout) if scoring.dropout else weights
    return (weights.reshape(*k.shape[:2], -1, k.shape[2]) @ v).view(q.shape)


def masked_softmax(scores: Tensor, mask: Tensor, sinks: Tensor | None = None) -> Tensor:
    scores = scores.masked_fill(~mask, torch.finfo(scores.dtype).min)
    if sinks is None:
        return scores.softmax(-1)
    column = sinks.to(scores.dtype)[:, None, None].expand(*scores.shape[:-1], 1)
    return torch.cat([scores, column], -1).softmax(-1)[..., :-1]


def masked_sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scoring: Scoring) -> Tensor:
    batch, heads, length, head_dim = q.shape
    if length == 1:
        # Heads that share a key pose as several queries, so the cache is read once and not copied.
        grouped = q.reshape(batch, k.shape[1], -1, head_dim)
        out = F.scaled_dot_product_attention(grouped, k, v, mask, scoring.dropout, scale=scoring.scale)
        return out.reshape(q.shape)
    return F.scaled_dot_product_attention(
        q, repeat_heads(k, heads), repeat_heads(v, heads), mask, scoring.dropout, scale=scoring.scale
    )


def unpadded_causal_sdpa(q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
    k, v = repeat_heads(k, q.shape[1]), repeat_heads(v, q.shape[1])
    return F.scaled_dot_product_attention(q, k, v, None, scoring.dropout, is_causal=True, scale=scoring.scale)


def causal_sdpa(q: Tensor, k: Tensor, v: Tensor, visibility: Visibility, scoring: Scoring) -> Tensor:
    return with_padding_last(partial(unpadded_causal_sdpa, scoring=scoring), q, k, v, visibility)


def with_padding_last(kernel: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, visibility: Visibility) -> Tensor:
    """A causal kernel takes no mask, so each row is rotated until its padding comes last."""
    slots, padding, length = visibility.span, visibility.padding[:, None], q.shape[2]
    there, back = (slots + padding) % length, (slots - padding + length) % length
    return _reorder(kernel(_reorder(q, there), _reorder(k, there), _reorder(v, there)), back)


def _reorder(states: Tensor, order: Tensor) -> Tensor:
    return states.gather(2, order.long()[:, None, :, None].expand_as(states))


def repeat_heads(states: Tensor, heads: int) -> Tensor:
    # Not enable_gqa: together with a mask, CUDA then falls back to its slowest kernel.
    batch, kv_heads, length, head_dim = states.shape
    return states[:, :, None].expand(-1, -1, heads // kv_heads, -1, -1).reshape(batch, heads, length, head_dim)
