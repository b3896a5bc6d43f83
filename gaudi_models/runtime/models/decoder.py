"""The decoder that every family runs on. It holds weights; options and state arrive with each call."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gaudi_models.runtime.backends.attention import soft_capped
from gaudi_models.runtime.backends.base import Backend
from gaudi_models.runtime.cache import KVCache, LayerCache
from gaudi_models.runtime.layers.attention import Attention, AttentionBlock, SinkAttention
from gaudi_models.runtime.layers.basic import Combine, Embedding, Linear, RMSNorm, whole_already
from gaudi_models.runtime.layers.latent_attention import LatentAttention
from gaudi_models.runtime.layers.mlp import FusedMLP, GatedMLP
from gaudi_models.runtime.layers.moe import ClampedMixture, GroupedMixture, MixtureOfExperts
from gaudi_models.runtime.layers.rope import Rotary
from gaudi_models.runtime.layers.step import Branches, Step, StepInputs, visible_keys
from gaudi_models.runtime.models.config import ModelConfig

# Runs `region(*args)`, a layer or the head: as it is, or compiled.
RunRegion = Callable[..., Tensor]


def run_directly(region: Callable[..., Tensor], *args: Any) -> Tensor:
    return region(*args)


def _attention(config: ModelConfig) -> AttentionBlock:
    if config.latent:
        return LatentAttention(config, config.latent)
    return SinkAttention(config) if config.sinks else Attention(config)


def _mlp(config: ModelConfig, index: int) -> nn.Module:
    if not ((moe := config.moe) and index in moe.layers):
        return (FusedMLP if config.fused_weights else GatedMLP)(config, config.intermediate_size)
    if moe.grouping:
        return GroupedMixture(config, moe, moe.grouping)
    return ClampedMixture(config, moe, moe.clamp) if moe.clamp else MixtureOfExperts(config, moe)


class DecoderLayer(nn.Module):
    def __init__(self, config: ModelConfig, index: int) -> None:
        super().__init__()
        self.residual_scale, self.dropout = config.residual_scale, config.residual_dropout
        self.input_layernorm = RMSNorm(config)
        self.self_attn = _attention(config)
        self.post_attention_layernorm = RMSNorm(config)
        self.sandwich_norms = config.sandwich_norms
        if config.sandwich_norms:
            self.pre_feedforward_layernorm, self.post_feedforward_layernorm = RMSNorm(config), RMSNorm(config)
        self.mlp = _mlp(config, index)

    def forward(self, x: Tensor, step: Step, cache: LayerCache | None) -> Tensor:
        backend = step.backend
        attended = self.self_attn(self.input_layernorm(x, backend), step, cache)
        if self.sandwich_norms:
            x = self._added(x, self.post_attention_layernorm(attended, backend))
            mixed = self.mlp(self.pre_feedforward_layernorm(x, backend), backend)
            return self._added(x, self.post_feedforward_layernorm(mixed, backend))
        x = self._added(x, attended)
        return self._added(x, self.mlp(self.post_attention_layernorm(x, backend), backend))

    def _added(self, x: Tensor, change: Tensor) -> Tensor:
        change = F.dropout(change, self.dropout) if self.training and self.dropout else change
        return x + _scaled(change, self.residual_scale)


def _scaled(x: Tensor, scale: float) -> Tensor:
    return x if scale == 1 else x * scale


class Decoder(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.embed_tokens = Embedding(config)
        self.rotary = Rotary(config.rope)
        self.local_rotary = Rotary(config.local_rope) if config.local_rope else None
        self.layers = nn.ModuleList(DecoderLayer(config, index) for index in range(config.num_layers))
        self.norm = RMSNorm(config)
        self.lm_head = Linear(config.hidden_size, config.vocab_size)
        self.combine_logits: Combine = whole_already
        self.virtual_tokens = 0  # of a prefix-tuning adapter; each prompt must start with as many stand-ins

    @property
    def attention_blocks(self) -> list[AttentionBlock]:
        return [each for each in self.modules() if isinstance(each, AttentionBlock)]

    def allocate_cache(self, batch_size: int, capacity: int, backend: Backend) -> KVCache:
        blocks = self.attention_blocks
        dtypes = [block.core.cache_dtype or backend.dtype for block in blocks]
        return KVCache(dtypes, blocks[0].cache_shapes, batch_size, capacity, backend)

    def angles(self, positions: Tensor, lengths: Tensor) -> dict[int | None, tuple[Tensor, Tensor]]:
        """Returns `Rotary`'s cos and sin, for each window size that the layers use."""
        usual = self.rotary(positions, lengths)
        local = self.local_rotary(positions, lengths) if self.local_rotary else usual
        return {window: local if window else usual for window in self.config.windows}

    def first_hidden(self, embeddings: Tensor) -> Tensor:
        return _scaled(embeddings, self.config.input_scale)

    def forward(
        self,
        inputs: StepInputs,
        backend: Backend,
        cache: KVCache | None = None,
        span: int | None = None,
        run: RunRegion = run_directly,
        branches: Branches | None = None,
    ) -> Tensor:
        """Hidden states [B, T, H]. With a `span`, one token per row attends to that many cached slots."""
        steps = self._branching_steps(inputs, backend, branches) if branches else self._steps(inputs, backend, span)
        x = self.first_hidden(inputs.tokens if inputs.tokens.is_floating_point() else self.embed_tokens(inputs.tokens))
        for index, (layer, window) in enumerate(zip(self.layers, self.config.windows, strict=True)):
            if backend.compiler:
                backend.compiler.mark_length(x, 1)
            x = run(layer, x, steps[window], cache.layers[index] if cache else None)
            backend.flush()
        return x

    def logits(self, hidden: Tensor, backend: Backend, run: RunRegion = run_directly) -> Tensor:
        """fp32 [B, T, V], the same on every rank."""
        if backend.compiler:
            backend.compiler.mark_length(hidden, 1)
        # Not self._head: that is a new object each time, and torch 2.7 would compile it anew.
        return self.whole_logits(run(Decoder._head, self, hidden, backend))

    def whole_logits(self, of_this_rank: Tensor) -> Tensor:
        logits = _scaled(self.combine_logits(of_this_rank).float(), self.config.logit_scale)
        return soft_capped(logits, self.config.logit_cap)

    def _head(self, hidden: Tensor, backend: Backend) -> Tensor:
        return self.lm_head(self.norm(hidden, backend), backend)

    def _steps(self, inputs: StepInputs, backend: Backend, span: int | None) -> dict[int | None, Step]:
        """One step record for each window size that the layers use."""
        tokens, padding, last = inputs
        prefill, width = span is None, tokens.shape[1]
        slots = torch.arange(width, dtype=last.dtype, device=last.device) if prefill else last
        angles = self.angles((slots - padding[:, None]).clamp(min=0), last + 1 - padding)
        causal_flag = prefill and backend.takes_causal_flag(width) and not self.config.plain_attention
        parts = backend.options.batch_split if prefill else backend.options.decode_batch_split
        steps = {}
        for window, (cos, sin) in angles.items():
            visibility = visible_keys(slots, span or width, padding, window, causal_flag)
            steps[window] = Step(backend, prefill, slots.long(), cos, sin, visibility, parts)
            if backend.compiler:
                steps[window].mark_lengths(backend.compiler)
        return steps

    def _branching_steps(self, inputs: StepInputs, backend: Backend, branches: Branches) -> dict[int | None, Step]:
        slots, parts = torch.arange(inputs.tokens.shape[1], device=backend.device), backend.options.batch_split
        return {
            window: Step(backend, True, slots, cos, sin, branches.visibility(slots, inputs.padding, window), parts)
            for window, (cos, sin) in self.angles(branches.positions, branches.positions.amax(1) + 1).items()
        }
