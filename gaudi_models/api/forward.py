"""One pass of a caller's: any mask and positions, a cache or none, and whatever is wanted from inside."""

import contextlib
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from gaudi_models.api.layout import Layout, packed_texts
from gaudi_models.api.past import PastKeyValues
from gaudi_models.errors import OptionError
from gaudi_models.runtime.backends.attention import attention_weights, mask_of
from gaudi_models.runtime.backends.base import Backend
from gaudi_models.runtime.layers.attention_core import AttentionCore
from gaudi_models.runtime.layers.moe import Router
from gaudi_models.runtime.models.decoder import Decoder
from gaudi_models.runtime.training.ulysses import SequenceRanks


@dataclass
class Pass:
    decoder: Decoder
    backend: Backend
    past: PastKeyValues | None
    ranks: SequenceRanks
    checkpointing: bool
    keeps_hidden_states: bool
    keeps_attentions: bool
    hidden_states: list[Tensor] = field(default_factory=list)
    attentions: list[Tensor] = field(default_factory=list)
    router_logits: list[Tensor] = field(default_factory=list)  # [B * T, E] for each layer with experts

    def run(self, x: Tensor, attention_mask: Tensor | None, position_ids: Tensor | None) -> Tensor:
        """From the embeddings [B, T, H] to what the head reads, for this rank's tokens."""
        start = self.past.used if self.past else 0
        virtual = 0 if start else self.decoder.virtual_tokens
        layout = self._layout(x, start, attention_mask, position_ids)
        x = F.pad(x, (0, 0, virtual, 0))
        span = self.past.take(len(x), x.shape[1]) if self.past else 0
        mine, filler = self.ranks.share(x.shape[1])
        steps = layout.lengthened(filler).steps(self.decoder, self.backend, span, mine)
        x = self.decoder.first_hidden(self.ranks.own(x))
        attended: list[tuple[Any, ...]] = []
        with self._watching(attended):
            for index, (layer, window) in enumerate(zip(self.decoder.layers, self.decoder.config.windows, strict=True)):
                if self.keeps_hidden_states:
                    self.hidden_states.append(x[:, virtual:])
                if self.checkpointing:
                    # ZeRO 3 has put the weights away again by the time that torch would compare their shapes.
                    x = checkpoint(layer, x, steps[window], None, use_reentrant=False, determinism_check="none")
                else:
                    x = layer(x, steps[window], self.past.cache.layers[index] if self.past else None)
                self.backend.flush()
        x = self.decoder.norm(x[:, virtual:], self.backend)
        if self.keeps_hidden_states:
            self.hidden_states.append(x)
        self.attentions = [_weights(*each)[:, :, virtual:, : layout.real.shape[1]].to(x.dtype) for each in attended]
        if virtual:
            by_row = (each.unflatten(0, (len(x), -1)) for each in self.router_logits)
            self.router_logits = [each[:, virtual:].flatten(0, 1) for each in by_row]
        return x

    def _layout(self, x: Tensor, start: int, mask: Tensor | None, position_ids: Tensor | None) -> Layout:
        """As in PEFT, virtual tokens come first, and a caller's mask and positions leave them out."""
        (batch, length, _), virtual = x.shape, self.decoder.virtual_tokens
        shape, own_start = (batch, max(0, start - virtual) + length), start or virtual
        if mask is not None and mask.shape != shape:
            raise OptionError(f"attention_mask is {list(mask.shape)}; the cached and new tokens need {list(shape)}")
        if position_ids is not None and position_ids.shape not in ((batch, length), (1, length)):
            raise OptionError(f"position_ids is {list(position_ids.shape)}, and the input is {[batch, length]}")
        real = torch.ones(shape, dtype=torch.bool) if mask is None else mask.cpu().bool()
        positions = torch.arange(length) + own_start if position_ids is None else position_ids.cpu() + virtual
        positions = torch.cat([torch.arange(own_start - start).expand(batch, -1), positions.expand(batch, -1)], 1)
        may_be_packed = mask is None and self.past is None and not virtual
        return Layout(
            F.pad(real, (virtual, 0), value=True), positions, packed_texts(positions) if may_be_packed else None
        )

    def _watching(self, attended: list[tuple[Any, ...]]) -> contextlib.ExitStack:
        """Hooks only keep tensors: a checkpointed layer must compute the same when it runs again without them."""
        hooks = contextlib.ExitStack()
        for module in self.decoder.modules():
            if isinstance(module, Router):
                hooks.enter_context(module.register_forward_hook(lambda _, __, out: self.router_logits.append(out)))
            elif isinstance(module, AttentionCore) and self.keeps_attentions:
                hooks.enter_context(module.register_forward_pre_hook(lambda _, given: attended.append(given[:5])))
        return hooks


def _weights(q: Tensor, k: Tensor, v: Tensor, visibility: Any, scoring: Any) -> Tensor:
    slots, mask = visibility.span, visibility.mask
    mask = mask_of(slots, slots, visibility.padding, visibility.window) if mask is None else mask
    return attention_weights(q, k, mask, scoring)
