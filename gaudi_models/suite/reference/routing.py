"""Watching and steering the reference's expert routers.

A near tie between experts may fall either way under rounding, and then the output jumps. To keep that
apart from ordinary rounding, noise is measured with the routing held to the fp32 run's, and the cost of near
ties is measured by flipping them on purpose.

Routers differ in their names and their sums, but each ends by taking the best few of some scores. Only the
winners of that choice are replaced, so the weights that follow from them are still the model's own.
"""

import contextlib
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gaudi_models.inputs.architecture import layer_number
from gaudi_models.suite.reference.choices import Choice, Steer, steered
from gaudi_models.suite.reference.forward import Span
from gaudi_models.suite.reference.traits import traits_of

_TIE_WIDTH = 5.0  # standard deviations of the rounding error in a gap between two scores


class Flip(NamedTuple):
    """Which near ties fall the other way in one copy of a text. More than two experts may tie."""

    above: int = 0  # how far above the last winner the expert that loses its place stands
    below: int = 0  # how far below the runner-up the one that takes it stands
    share: float = 1.0  # of such ties
    width: float = _TIE_WIDTH

    @property
    def is_wide(self) -> bool:
        return self.width > _TIE_WIDTH

    @property
    def is_usual(self) -> bool:
        return not (self.above or self.below or self.is_wide)


# A healthy accelerator may err twice as far as transformers does, and then ties twice as wide fall either way.
_WIDE = Flip(width=2 * _TIE_WIDTH), Flip(share=0.5, width=2 * _TIE_WIDTH)
FLIPS = (Flip(), *[Flip(share=0.5)] * 4, Flip(1, 0), Flip(0, 1), Flip(1, 1), *_WIDE)


class Routing:
    """The routing of one row. On a model without experts every method does nothing."""

    def __init__(self, preferences: dict[int, Tensor] | None = None) -> None:
        """To hold the reference to an engine's experts, give `preferences` and run `passes.score` inside `held`.

        They are by layer number, [1, tokens, experts], and the experts with the highest figures win.
        """
        self._preferences = preferences or {}
        # By choice and reading: the winners and then two runners-up [tokens, groups, count + 2], and their scores.
        self._ranked: dict[tuple[Choice, int], tuple[Tensor, Tensor]] = {}
        self._has_negatives: set[Choice] = set()
        # By precision and choice: the sum of the gaps' squared errors, and their number.
        self._errors: dict[tuple[str, Choice], Tensor] = defaultdict(lambda: torch.zeros(2, dtype=torch.float64))

    @property
    def has_experts(self) -> bool:
        return bool(self._ranked or self._preferences)

    def experts_from(self) -> list[int]:
        """Returns for each expert the first position at which it wins in any layer, or -1."""
        firsts = [-1] * max((choice.width for choice, _ in self._ranked), default=0)
        for (choice, _), (experts, _) in self._ranked.items():
            for position, winners in enumerate(
                experts[..., : choice.count].flatten(1).tolist() if choice.width == len(firsts) else ()
            ):
                for expert in (each for each in winners if not 0 <= firsts[each] <= position):
                    firsts[expert] = position
        return firsts

    def recorded(self, model: Any) -> contextlib.AbstractContextManager[None]:
        def keep(choice: Choice, span: Span, scores: Tensor) -> Tensor:
            values, experts = _ranking(choice, scores[0])
            if ((scores < 0) & scores.isfinite()).any():
                self._has_negatives.add(choice)
            earlier = self._ranked.get((choice, span.reading), (experts[:0], values[:0]))
            self._ranked[choice, span.reading] = torch.cat([earlier[0], experts]), torch.cat([earlier[1], values])
            return experts[None, ..., : choice.count]

        return _routed(model, keep)

    def held(self, model: Any, copies: int, precision: str) -> contextlib.AbstractContextManager[None]:
        """The recorded experts win, and the error of their lead in this precision is noted."""

        def hold(choice: Choice, span: Span, scores: Tensor) -> Tensor | None:
            preferred = self._preferences.get(layer_number(choice.block))
            if preferred is not None and (1, preferred.shape[2]) == scores.shape[2:]:
                return preferred[:, span.start : span.end, None].topk(choice.count).indices.expand(copies, -1, -1, -1)
            if (choice, span.reading) not in self._ranked:
                return None
            experts, exact = (each[..., : choice.count + 1] for each in self._recorded(choice, span))
            experts = experts.expand(copies, -1, -1, -1)
            errors = self._gap(choice, scores.gather(3, experts)) - self._gap(choice, exact)
            errors = errors[errors.isfinite()]
            self._errors[precision, choice] += torch.tensor([errors.square().sum(), errors.numel()])
            return experts[..., :-1]

        return _routed(model, hold)

    def flipped(self, model: Any, copies: range, precision: str) -> contextlib.AbstractContextManager[None]:
        """Near ties fall the other way, in each of the `copies` as `FLIPS` says."""
        generator = torch.Generator().manual_seed(copies.start)

        def flip(choice: Choice, span: Span, scores: Tensor) -> Tensor:
            squares, number = self._errors[precision, choice].tolist()
            deviation = (squares / max(number, 1)) ** 0.5
            (values, experts), (were, exact) = _ranking(choice, scores), self._recorded(choice, span)
            coins, winners = torch.rand(values.shape[:-1], generator=generator), experts[..., : choice.count].clone()
            for copy, (above, below, share, width) in enumerate(FLIPS[copies.start : copies.stop]):
                loser, gainer = choice.count - 1 - above, choice.count + below
                if loser >= 0 and gainer < values.shape[-1]:
                    was_tied, is_tied = (
                        self._gap(choice, each[..., [loser, gainer]]) < width * deviation
                        for each in (exact, values[copy])
                    )
                    # Earlier flips may have turned a tie already, and flipping it again would undo that.
                    order = were.where(was_tied[..., None], experts[copy])
                    swaps = (was_tied | is_tied) & (coins[copy] < share)
                    winners[copy] = order[..., : choice.count]
                    winners[copy, ..., loser] = order[..., gainer].where(swaps, order[..., loser])
            return winners

        return _routed(model, flip)

    def _recorded(self, choice: Choice, span: Span) -> tuple[Tensor, Tensor]:
        experts, scores = self._ranked[choice, span.reading]
        return experts[span.start : span.end], scores[span.start : span.end]

    def _gap(self, choice: Choice, ranked: Tensor) -> Tensor:
        """Returns the last winner's lead. The error of a probability grows with its size, and of its logarithm not."""
        pair = ranked[..., -2:] if choice in self._has_negatives else ranked[..., -2:].log()
        return pair[..., 0] - pair[..., 1]


def _ranking(choice: Choice, scores: Tensor) -> tuple[Tensor, Tensor]:
    return scores.topk(min(choice.count + 2, scores.shape[-1]))


def _routed(model: Any, steer: Steer) -> contextlib.AbstractContextManager[None]:
    if not (choices := traits_of(model).choices):
        return contextlib.nullcontext()
    return steered(model, lambda choice, span, scores: steer(choice, span, scores) if choice in choices else None)
