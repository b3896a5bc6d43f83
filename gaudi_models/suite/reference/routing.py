"""Watching and steering the reference's expert routers.

A near tie between two experts may fall either way under rounding, and then the output jumps. To keep that
apart from ordinary rounding, noise is measured with the routing held to the fp32 run's, and the cost of near
ties is measured by flipping them on purpose.

Routers differ between transformers releases, but all start with a linear layer named `gate`. So its input is
moved, just far enough to move its logits as wanted.
"""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

# Gets a layer's index and its router logits [copies, tokens, experts]; returns what to add to them.
_Nudge = Callable[[int, Tensor], Tensor | None]

_TIE_WIDTH = 5.0  # standard deviations of the rounding error in a gap between two logits


class Routing:
    """The routing of one row. On a model without experts every method does nothing."""

    def __init__(self, logits: dict[int, Tensor] | None = None) -> None:
        """`logits` take the place of recorded ones."""
        self._exact = logits or {}  # by layer: [1, tokens, experts]
        # By precision and layer: the sum of the logits' squared errors, and their number.
        self._errors: dict[tuple[str, int], Tensor] = defaultdict(lambda: torch.zeros(2, dtype=torch.float64))

    @property
    def has_experts(self) -> bool:
        return bool(self._exact)

    def recorded(self, model: Any) -> contextlib.AbstractContextManager[None]:
        def keep(layer: int, logits: Tensor) -> None:
            self._exact[layer] = torch.cat([self._exact[layer], logits], 1) if layer in self._exact else logits

        return _nudged(model, 1, keep)

    def held(self, model: Any, copies: int, precision: str) -> contextlib.AbstractContextManager[None]:
        """The recorded experts win, and the logits' error in this precision is noted."""
        done: dict[int, int] = defaultdict(int)

        def hold(layer: int, logits: Tensor) -> Tensor | None:
            if layer not in self._exact:
                return None
            exact = self._exact[layer][:, done[layer] : done[layer] + logits.shape[1]]
            done[layer] += logits.shape[1]
            self._errors[precision, layer] += torch.tensor([(logits - exact).square().sum(), logits.numel()])
            winners = exact.topk(model.config.num_experts_per_tok).indices
            chosen = torch.zeros_like(exact, dtype=torch.bool).scatter(2, winners, True)
            lead = logits.masked_fill(~chosen, torch.inf).amin(2) - logits.masked_fill(chosen, -torch.inf).amax(2)
            safe = 4 * torch.finfo(model.dtype).eps * logits.abs().amax(2)  # a lead that survives rounding
            return (safe - lead).clamp(min=0)[..., None] * ~chosen * -1

        return _nudged(model, copies, hold)

    def flipped(self, model: Any, copies: range, precision: str) -> contextlib.AbstractContextManager[None]:
        """Near ties fall the other way: all of them in copy 0, and a random half in each other."""
        generator = torch.Generator().manual_seed(copies.start)
        count = model.config.num_experts_per_tok

        def flip(layer: int, logits: Tensor) -> Tensor | None:
            if count == logits.shape[2]:
                return None
            squares, number = self._errors[precision, layer].tolist()
            width = _TIE_WIDTH * (2 * squares / number) ** 0.5
            top = logits.topk(count + 1)
            gap = top.values[..., -2] - top.values[..., -1]
            coin = torch.rand(gap.shape, generator=generator) < 0.5
            coin[0] |= copies.start == 0
            move = ((gap / 2 + 1e-5) * (coin & (gap < width)))[..., None]
            return torch.zeros_like(logits).scatter(2, top.indices[..., -2:], torch.cat([-move, move], 2))

        return _nudged(model, len(copies), flip)


@contextlib.contextmanager
def _nudged(model: Any, copies: int, nudge: _Nudge) -> Iterator[None]:
    def before_router(layer: int, router: Any, hidden: Tensor) -> Tensor:
        weight = router.weight.float()
        change = nudge(layer, (hidden.float() @ weight.T).view(copies, -1, len(weight)))
        if change is None:
            return hidden
        return (hidden + (change @ torch.linalg.pinv(weight).T).view(hidden.shape)).to(hidden.dtype)

    with contextlib.ExitStack() as hooks:
        for index, layer in enumerate(model.model.layers):
            if hasattr(layer.mlp, "experts"):
                hook = layer.mlp.gate.register_forward_pre_hook(
                    lambda router, inputs, index=index: before_router(index, router, inputs[0])
                )
                hooks.enter_context(hook)
        yield
