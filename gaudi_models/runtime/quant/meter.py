"""Measuring a loaded decoder's activations, through hooks. Padding is left out."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from gaudi_models.runtime.backends.base import Backend
from gaudi_models.runtime.backends.experts import by_one_expert
from gaudi_models.runtime.layers.attention_core import AttentionCore
from gaudi_models.runtime.layers.basic import Linear
from gaudi_models.runtime.layers.experts import RoutedExperts
from gaudi_models.runtime.layers.step import StepInputs
from gaudi_models.runtime.models.decoder import Decoder
from gaudi_models.runtime.parallel.group import RankGroup
from gaudi_models.runtime.weights import stored_name


class Meter:
    """A graph or a compiled region runs no hooks, so the model must run without them."""

    def __init__(self, model: Decoder) -> None:
        self._largest: dict[str, Tensor] = {}
        model.register_forward_pre_hook(self._begin)
        for path, module in model.named_modules():
            name = stored_name(path)
            if isinstance(module, Linear) and not module.stays_plain:
                module.register_forward_pre_hook(partial(self._see_linear, name))
            elif isinstance(module, AttentionCore) and not module.stays_plain:
                module.register_forward_pre_hook(partial(self._see_attention, name.removesuffix(".core")))
            elif isinstance(module, RoutedExperts):
                module.register_forward_pre_hook(partial(self._see_experts, name))

    def result(self, group: RankGroup) -> dict[str, float]:
        """Every rank must ask."""
        if not self._largest:
            return {}
        return dict(zip(self._largest, group.largest(torch.stack(list(self._largest.values()))).tolist(), strict=True))

    def _begin(self, model: Decoder, arguments: tuple[Any, ...]) -> None:
        inputs: StepInputs = arguments[0]
        self._padding, self._last = inputs.padding[:, None], inputs.last
        width = inputs.tokens.shape[1]
        slots = torch.arange(width, device=inputs.last.device) if arguments[3] is None else inputs.last
        self._real = self._is_real(slots)  # [B, T]

    def _is_real(self, slots: Tensor) -> Tensor:
        return (slots >= self._padding) & (slots <= self._last)

    def _note(self, name: str, sizes: Tensor, real: Tensor | None) -> None:
        largest = (sizes if real is None else sizes.masked_fill(~real, 0)).amax().float()
        self._largest[name] = torch.maximum(self._largest.get(name, largest), largest)

    def _see_linear(self, name: str, linear: Linear, arguments: tuple[Any, ...]) -> None:
        sizes = arguments[0].abs().amax(-1)
        # The head may get only the last slots, and the shared expert gets all rows as one.
        real = self._real.flatten() if sizes.dim() == 1 else self._real[:, -sizes.shape[1] :]
        self._note(name, sizes, None if sizes.shape[1:] == (1,) else real)

    def _see_attention(self, name: str, core: AttentionCore, arguments: tuple[Any, ...]) -> None:
        q, k, v, visibility = arguments[:4]
        self._note(f"{name}.queries", q.abs().amax((1, 3)), self._real)
        for point, states in (("keys", k), ("values", v)):
            self._note(f"{name}.{point}", states.abs().amax((1, 3)), self._is_real(visibility.span))

    def _see_experts(self, name: str, experts: RoutedExperts, arguments: tuple[Any, ...]) -> None:
        """All experts of a layer share their activations' scales, so that one that was never chosen has them too."""
        tokens, chosen, real = arguments[0], arguments[1], self._real.flatten()
        backend: Backend = arguments[3]
        for projection in ("gate_proj", "up_proj"):
            self._note(f"{name}.{projection}", tokens.abs().amax(-1), real)
        for expert in range(len(experts.gate_proj)):
            inner = experts.weights().inner(tokens, by_one_expert(expert, backend.linear))
            self._note(f"{name}.down_proj", inner.abs().amax(-1), real & (chosen == expert).any(1))
