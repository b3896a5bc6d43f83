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
    whole_already,
)
from gaudi_models.runtime.layers.step import Step
from gaudi_models.runtime.models.config import ModelConfig


class Attention(nn.Module):
    """Head counts come from the weights, so the same code runs any rank's share."""

    virtual: Tensor | None  # a prefix-tuning adapter's keys and values, [2, P, Hkv, D]

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        hidden, self.head_dim = config.hidden_size, config.head_dim
        self.scale = config.attention_scale or self.head_dim**-0.5
        self.cap, self.dropout = config.attention_cap, config.attention_dropout
        self.q_proj = Linear(hidden, config.num_heads * self.head_dim, config.qkv_bias)
        self.k_proj = Linear(hidden, config.num_kv_heads * self.head_dim, config.qkv_bias)
        self.v_proj = Linear(hidden, config.num_kv_heads * self.head_dim, config.qkv_bias)
        self.q_norm = RMSNorm(config, self.head_dim) if config.head_norms else None
        self.k_norm = RMSNorm(config, self.head_dim) if config.head_norms else None
        self.core = AttentionCore()
        self.o_proj = Linear(config.num_heads * self.head_dim, hidden, config.output_bias)
        self.combine: Combine = whole_already
        self.start_combining: StartCombining = nothing_to_wait_for
        self.fused_widths: list[int] = []
        self.register_buffer("virtual", None, persistent=False)

    @property
    def kv_heads(self) -> int:
        return (self.fused_widths[1] if self.fused_widths else self.k_proj.outputs) // self.head_dim

    def fuse_qkv(self) -> None:
        """One matmul in the place of three, once they are loaded."""
        parts = self.q_proj, self.k_proj, self.v_proj
        self.fused_widths = [part.outputs for part in parts]
        self.qkv_proj = Linear(self.q_proj.weight.shape[1], sum(self.fused_widths), self.q_proj.bias is not None)
        for name, _ in list(self.qkv_proj.named_parameters()):
            setattr(self.qkv_proj, name, nn.Parameter(torch.cat([getattr(part, name) for part in parts]), False))
        del self.q_proj, self.k_proj, self.v_proj

    def forward(self, x: Tensor, step: Step, cache: LayerCache | None) -> Tensor:
        backend, visibility = step.backend, step.visibility
        q, k, v = self._project(x, backend)
        q, k = backend.rotate(q, step.cos, step.sin), backend.rotate(k, step.cos, step.sin)
        if self.virtual is not None and step.prefill:
            k, v = (_with_virtual(own, given, step) for own, given in zip((k, v), self.virtual, strict=True))
        k, v = self.core.to_stored(k, v, backend)
        if cache is not None:
            cache.write(step.slots, k, v)
            if not step.prefill:
                k, v = cache.gather(visibility.span) if visibility.gathered else cache.read(visibility.span.shape[0])
        scoring = Scoring(self.scale, self.cap, self.dropout if self.training else 0.0)
        if step.batch_parts == 1:
            return self.combine(self._output(self.core(q, k, v, visibility, scoring, backend), backend))
        pending, size = [], -(-len(x) // step.batch_parts)
        for start in range(0, len(x), size):  # each part's sum over the ranks travels while the next is computed
            rows = slice(start, start + size)
            out = self.core(q[rows], k[rows], v[rows], visibility.of_rows(rows), scoring, backend)
            pending.append(self.start_combining(self._output(out, backend)))
            backend.flush()
        return torch.cat([finish() for finish in pending])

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

    def _output(self, out: Tensor, backend: Backend) -> Tensor:
        return self.o_proj(out.transpose(1, 2).flatten(2), backend)


def _with_virtual(own: Tensor, given: Tensor, step: Step) -> Tensor:
    """A row's first tokens only hold the virtual ones' places, so masks, windows and positions need no change."""
    places = step.slots - step.visibility.padding[:, None]  # [B, T]
    held = places.clamp(0, len(given) - 1)
    return torch.where((held == places)[:, None, :, None], given[held].transpose(1, 2), own)
