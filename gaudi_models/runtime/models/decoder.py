"""The decoder that every family runs on. It holds weights; options and state arrive with each call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from gaudi_models.runtime.backends.attention import soft_capped
from gaudi_models.runtime.backends.base import Backend
from gaudi_models.runtime.cache import KVCache, LayerCache
from gaudi_models.runtime.layers.attention import Attention
from gaudi_models.runtime.layers.basic import Combine, Embedding, Linear, RMSNorm, whole_already
from gaudi_models.runtime.layers.mlp import GatedMLP
from gaudi_models.runtime.layers.moe import MixtureOfExperts
from gaudi_models.runtime.layers.rope import Rotary
from gaudi_models.runtime.layers.step import Step, StepInputs, visible_keys
from gaudi_models.runtime.models.config import ModelConfig

# Runs `region(*args)`, a layer or the head: as it is, or compiled.
RunRegion = Callable[..., Tensor]


def run_directly(region: Callable[..., Tensor], *args: Any) -> Tensor:
    return region(*args)


class DecoderLayer(nn.Module):
    def __init__(self, config: ModelConfig, index: int) -> None:
        super().__init__()
        moe = config.moe
        self.input_layernorm = RMSNorm(config)
        self.self_attn = Attention(config)
        self.post_attention_layernorm = RMSNorm(config)
        self.sandwich_norms = config.sandwich_norms
        if config.sandwich_norms:
            self.pre_feedforward_layernorm, self.post_feedforward_layernorm = RMSNorm(config), RMSNorm(config)
        self.mlp = (
            MixtureOfExperts(config, moe) if moe and index in moe.layers else GatedMLP(config, config.intermediate_size)
        )

    def forward(self, x: Tensor, step: Step, cache: LayerCache | None) -> Tensor:
        backend = step.backend
        attended = self.self_attn(self.input_layernorm(x, backend), step, cache)
        if self.sandwich_norms:
            x = x + self.post_attention_layernorm(attended, backend)
            mixed = self.mlp(self.pre_feedforward_layernorm(x, backend), backend)
            return x + self.post_feedforward_layernorm(mixed, backend)
        x = x + attended
        return x + self.mlp(self.post_attention_layernorm(x, backend), backend)


class Decoder(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.embed_tokens = Embedding(config)
        self.rotary = Rotary(config.rope, config.head_dim)
        self.layers = nn.ModuleList(DecoderLayer(config, index) for index in range(config.num_layers))
        self.norm = RMSNorm(config)
        self.lm_head = Linear(config.hidden_size, config.vocab_size)
        self.combine_logits: Combine = whole_already
        self.virtual_tokens = 0  # of a prefix-tuning adapter; each prompt must start with as many stand-ins

    @property
    def attention_blocks(self) -> list[Attention]:
        return [each for each in self.modules() if isinstance(each, Attention)]

    def allocate_cache(self, batch_size: int, capacity: int, backend: Backend) -> KVCache:
        blocks = self.attention_blocks
        dtypes = [block.core.cache_dtype or backend.dtype for block in blocks]
        return KVCache(dtypes, (batch_size, blocks[0].kv_heads, capacity, self.config.head_dim), backend)

    def forward(
        self,
        inputs: StepInputs,
        backend: Backend,
        cache: KVCache | None = None,
        span: int | None = None,
        run: RunRegion = run_directly,
    ) -> Tensor:
        """Hidden states [B, T, H]. With a `span`, one token per row attends to that many cached slots."""
        steps = self._steps(inputs, backend, span)
        x = inputs.tokens if inputs.tokens.is_floating_point() else self.embed_tokens(inputs.tokens)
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
        return soft_capped(self.combine_logits(of_this_rank).float(), self.config.logit_cap)

    def _head(self, hidden: Tensor, backend: Backend) -> Tensor:
        return self.lm_head(self.norm(hidden, backend), backend)

    def _steps(self, inputs: StepInputs, backend: Backend, span: int | None) -> dict[int | None, Step]:
        """One step record for each window size that the layers use."""
        tokens, padding, last = inputs
        prefill, width = span is None, tokens.shape[1]
        slots = torch.arange(width, dtype=last.dtype, device=last.device) if prefill else last
        cos, sin = self.rotary((slots - padding[:, None]).clamp(min=0), last + 1 - padding)
        causal_flag = prefill and backend.takes_causal_flag(width) and not self.config.attention_cap
        parts = backend.options.batch_split if prefill else backend.options.decode_batch_split
        steps = {}
        for window in dict.fromkeys(self.config.windows):
            visibility = visible_keys(slots, span or width, padding, window, causal_flag)
            steps[window] = Step(backend, prefill, slots.long(), cos, sin, visibility, parts)
            if backend.compiler:
                steps[window].mark_lengths(backend.compiler)
        return steps
