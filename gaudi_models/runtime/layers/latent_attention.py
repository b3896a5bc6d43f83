"""Attention whose keys and values are all made from one short vector for each token: the latent."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from gaudi_models.runtime.backends.base import Backend
from gaudi_models.runtime.cache import LayerCache
from gaudi_models.runtime.layers.attention import AttentionBlock
from gaudi_models.runtime.layers.basic import Linear, PlainLinear, RMSNorm
from gaudi_models.runtime.layers.step import Step
from gaudi_models.runtime.models.config import LatentConfig, ModelConfig

_NORM_EPS = 1e-6  # The inner norms do not take the config's.


class LatentAttention(AttentionBlock):
    """The cache holds the latent alone, with the one rotated key that all heads share.

    A prefill expands it into keys and values. Later steps fold that expansion into the queries and the output, so
    they attend to the cache as it is.
    """

    def __init__(self, config: ModelConfig, latent: LatentConfig) -> None:
        super().__init__(config)
        hidden, heads, inner = config.hidden_size, config.num_heads, replace(config, norm_eps=_NORM_EPS)
        self.rank, self.value_dim, self.interleaved = latent.rank, latent.value_dim, latent.interleaved
        self.turned, self.unturned = config.rope.width, config.head_dim - config.rope.width
        self.compresses_queries = latent.query_rank > 0
        if latent.query_rank:
            self.q_a_proj = Linear(hidden, latent.query_rank, config.qkv_bias)
            self.q_a_layernorm = RMSNorm(inner, latent.query_rank)
            self.q_b_proj = Linear(latent.query_rank, heads * self.head_dim)
        else:
            self.q_proj = Linear(hidden, heads * self.head_dim)
        self.kv_a_proj_with_mqa = Linear(hidden, self.rank + self.turned, config.qkv_bias)
        self.kv_a_layernorm = RMSNorm(inner, self.rank)
        self.kv_b_proj = PlainLinear(self.rank, heads * (self.unturned + self.value_dim))
        self.o_proj = Linear(heads * self.value_dim, hidden, config.output_bias)
        self.core.stays_plain = True

    @property
    def cache_shapes(self) -> list[tuple[int, int]]:
        return [(1, self.rank + self.turned)]

    def _states(self, x: Tensor, step: Step, cache: LayerCache | None) -> tuple[Tensor, Tensor, Tensor]:
        backend = step.backend
        q, q_turned = self._queries(x, backend).split_with_sizes([self.unturned, self.turned], -1)
        latent, k_turned = self.kv_a_proj_with_mqa(x, backend).split_with_sizes([self.rank, self.turned], -1)
        latent = self.kv_a_layernorm(latent.contiguous(), backend)  # [B, T, R]
        q_turned, k_turned = self._rotated(q_turned, step), self._rotated(k_turned[:, None], step)
        if cache is not None:
            cache.write(step.slots, torch.cat([latent[:, None], k_turned], -1))
            if not step.prefill:
                [held] = cache.read(step.visibility)  # [B, 1, S, R + turned]
                # The keys serve as values too, so that nothing is copied. `_output` drops their turned part.
                return torch.cat([_by_head(q, self._expansions()[0]), q_turned], -1), held, held
        expanded = self.kv_b_proj(latent, backend).unflatten(2, (q.shape[1], -1)).transpose(1, 2)
        k, v = expanded.split_with_sizes([self.unturned, self.value_dim], -1)
        q, k = torch.cat([q, q_turned], -1), torch.cat([k, k_turned.expand_as(q_turned)], -1)
        width = max(self.head_dim, self.value_dim)  # Fused kernels want one width.
        return _widened(q, width), _widened(k, width), _widened(v, width)

    def _output(self, out: Tensor, step: Step) -> Tensor:
        if step.prefill:
            return super()._output(out[..., : self.value_dim], step)
        return super()._output(_by_head(out[..., : self.rank], self._expansions()[1].mT), step)

    def _queries(self, x: Tensor, backend: Backend) -> Tensor:
        """[B, H, T, D]."""
        if self.compresses_queries:
            q = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(x, backend), backend), backend)
        else:
            q = self.q_proj(x, backend)
        return q.unflatten(2, (-1, self.head_dim)).transpose(1, 2)

    def _rotated(self, x: Tensor, step: Step) -> Tensor:
        """Interleaved pairs are sorted into halves. Queries and keys are sorted alike, so no score changes."""
        x = torch.cat([x[..., ::2], x[..., 1::2]], -1) if self.interleaved else x.contiguous()
        return step.backend.rotate(x, step.cos, step.sin)

    def _expansions(self) -> list[Tensor]:
        """Returns the maps from the latent to the keys and to the values, [H, width, R] each."""
        widths = [self.unturned, self.value_dim]
        return list(self.kv_b_proj.weight.view(-1, sum(widths), self.rank).split_with_sizes(widths, 1))


def _by_head(x: Tensor, maps: Tensor) -> Tensor:
    """[B, H, T, I] times [H, I, O]. A broadcast would copy the maps for each row."""
    batch, heads, length, _ = x.shape
    return (x.transpose(0, 1).flatten(1, 2) @ maps).view(heads, batch, length, -1).transpose(0, 1)


def _widened(x: Tensor, width: int) -> Tensor:
    return x if x.shape[-1] == width else F.pad(x, (0, width - x.shape[-1]))
