from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from gaudi_models.runtime.backends.attention import Scoring
from gaudi_models.runtime.backends.base import Backend
from gaudi_models.runtime.cache import LayerCache
from gaudi_models.runtime.layers.attention_core import AttentionCore
from gaudi_models.runtime.layers.basic import (
    Combine,
    Linear,
    RMSNorm,
    StartCombining,
    nothing_to_wait_for,
    unloaded,
    whole_already,
)
from gaudi_models.runtime.layers.step import Step
from gaudi_models.runtime.models.config import ModelConfig


class AttentionBlock(nn.Module, ABC):
    """Head counts come from the weights, so the same code runs any rank's share."""

    o_proj: Linear

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.head_dim, self.scale = config.head_dim, config.attention_scale or config.head_dim**-0.5
        self.cap, self.dropout = config.attention_cap, config.attention_dropout
        self.core = AttentionCore()
        self.combine: Combine = whole_already
        self.start_combining: StartCombining = nothing_to_wait_for

    @property
    @abstractmethod
    def cache_shapes(self) -> list[tuple[int, int]]:
        """The heads and the width of each tensor that the cache holds."""

    def forward(self, x: Tensor, step: Step, cache: LayerCache | None) -> Tensor:
        backend, visibility, scoring = step.backend, step.visibility, self._scoring()
        q, k, v = self._states(x, step, cache)
        if step.batch_parts == 1:
            return self.combine(self._output(self.core(q, k, v, visibility, scoring, backend), step))
        pending, size = [], -(-len(x) // step.batch_parts)
        for start in range(0, len(x), size):  # each part's sum over the ranks travels while the next is computed
            rows = slice(start, start + size)
            out = self.core(q[rows], k[rows], v[rows], visibility.of_rows(rows), scoring, backend)
            pending.append(self.start_combining(self._output(out, step)))
            backend.flush()
        return torch.cat([finish() for finish in pending])

    @abstractmethod
    def _states(self, x: Tensor, step: Step, cache: LayerCache | None) -> tuple[Tensor, Tensor, Tensor]:
        """Writes to the cache, and returns the queries with the keys and values that they attend to."""

    def _scoring(self) -> Scoring:
        return Scoring(self.scale, self.cap, self.dropout if self.training else 0.0)

    def _output(self, out: Tensor, step: Step) -> Tensor:
        return self.o_proj(out.transpose(1, 2).flatten(2), step.backend)


class Attention(AttentionBlock):
    virtual: Tensor | None  # a prefix-tuning adapter's keys and values, [2, P, Hkv, D]

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        hidden, bias = config.hidden_size, config.qkv_bias
        widths = [heads * self.head_dim for heads in (config.num_heads, config.num_kv_heads, config.num_kv_heads)]
        self.fused_widths = widths if config.fused_weights else []
        if config.fused_weights:
            self.qkv_proj = Linear(hidden, sum(widths), bias)
        else:
            self.q_proj, self.k_proj, self.v_proj = (Linear(hidden, width, bias) for width in widths)
        self.q_norm = RMSNorm(config, self.head_dim) if config.head_norms else None
        self.k_norm = RMSNorm(config, self.head_dim) if config.head_norms else None
        self.o_proj = Linear(widths[0], hidden, config.output_bias)
        self.register_buffer("virtual", None, persistent=False)

    @property
    def cache_shapes(self) -> list[tuple[int, int]]:
        heads = (self.fused_widths[1] if self.fused_widths else self.k_proj.outputs) // self.head_dim
        return [(heads, self.head_dim)] * 2

    def fuse_qkv(self) -> None:
        """One matmul in the place of three, once they are loaded."""
        parts = self.q_proj, self.k_proj, self.v_proj
        self.fused_widths = [part.outputs for part in parts]
        biases: list[Tensor] = [part.bias for part in parts if part.bias is not None]
        self.qkv_proj = Linear.of(torch.cat([part.weight for part in parts]), torch.cat(biases) if biases else None)
        del self.q_proj, self.k_proj, self.v_proj

    def _states(self, x: Tensor, step: Step, cache: LayerCache | None) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = self._project(x, step.backend)
        q, k = _rotated(q, step), _rotated(k, step)
        if self.virtual is not None and step.prefill:
            k, v = (_with_virtual(own, given, step) for own, given in zip((k, v), self.virtual, strict=True))
        k, v = self.core.to_stored(k, v, step.backend)
        if cache is not None:
            cache.write(step.slots, k, v)
            if not step.prefill:
                k, v = cache.read(step.visibility)
        return q, k, v

    def _project(self, x: Tensor, backend: Backend) -> tuple[Tensor, Tensor, Tensor]:
        """[B, H, T, D] each."""
        if self.fused_widths:
            parts = self.qkv_proj(x, backend).split_with_sizes(self.fused_widths, -1)
        else:
            parts = self.q_proj(x, backend), self.k_proj(x, backend), self.v_proj(x, backend)
        q, k, v = (part.view(x.shape[0], x.shape[1], -1, self.head_dim) for part in parts)
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q, backend), self.k_norm(k, backend)
        return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)


class SinkAttention(Attention):
    """Each head has a trained score that takes a share of its attention, and adds nothing to the output."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.sinks = unloaded(config.num_heads)

    def _scoring(self) -> Scoring:
        return super()._scoring()._replace(sinks=self.sinks)


def _rotated(x: Tensor, step: Step) -> Tensor:
    """Only as much of a head turns as there are angles."""
    if (width := step.cos.shape[-1]) == x.shape[-1]:
        return step.backend.rotate(x, step.cos, step.sin)
    return torch.cat([step.backend.rotate(x[..., :width].contiguous(), step.cos, step.sin), x[..., width:]], -1)


def _with_virtual(own: Tensor, given: Tensor, step: Step) -> Tensor:
    """A row's first tokens only hold the virtual ones' places, so masks, windows and positions need no change."""
    places = step.slots - step.visibility.padding[:, None]  # [B, T]
    held = places.clamp(0, len(given) - 1)
    return torch.where((held == places)[:, None, :, None], given[held].transpose(1, 2), own)
