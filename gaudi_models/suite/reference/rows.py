"""Scoring rows with the reference, and measuring what each precision costs on them."""

import contextlib
import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from typing import Any

import numpy
import torch
from torch import Tensor

from gaudi_models.base.distance import Distances, brief, distances
from gaudi_models.base.progress import progress
from gaudi_models.base.traffic import TOP_TOKENS
from gaudi_models.devices.processor import prefers_onednn
from gaudi_models.errors import GaudiModelsError
from gaudi_models.inputs.checkpoint import Checkpoint
from gaudi_models.suite.reference import blamed_on_the_reference
from gaudi_models.suite.reference.directions import Direction, directions_of, moves
from gaudi_models.suite.reference.fp8 import Fp8Rounding
from gaudi_models.suite.reference.model import fits_in_memory, load_reference
from gaudi_models.suite.reference.passes import copies_at_once, last_step_through_the_cache, score_in_pieces
from gaudi_models.suite.reference.precisions import EXACT, PRECISIONS, Precision
from gaudi_models.suite.reference.products import OneDnnProducts, SplitProducts, is_slow
from gaudi_models.suite.reference.routing import FLIPS, Routing
from gaudi_models.suite.reference.traits import MOVED_BY_ROUNDING, Traits, traits_of
from gaudi_models.suite.store.formats import Noise, ReferenceRow, Rerun
from gaudi_models.suite.store.tables import packed

_WORTH_COLLECTING = 10**7  # weights; collecting the last model takes longer than running a smaller one
_DIRECTED_STEPS, _LONGEST_DIRECTED = 1024, 2048  # Directions are taken on this many steps, of rows up to this length.
_STEPS_WORTH_A_LAYER = 48  # Fewer could not tell one layer from the next.
_PASS_TOKENS = 32  # Reading the weights takes a pass about as long as this many more tokens.
DIRECTIONS_BUDGET = 2e13  # in weights times tokens; two cores get through it in a few minutes

Shifts = Mapping[str, Sequence[int]]  # by precision; see `passes.score`


def usual_shifts(precision: str) -> tuple[int, ...]:
    return (1, 7) if precision == "float32" else (0, 1, 7, 20)


@dataclass(eq=False)
class Row:
    """A reference row in the making."""

    prompt: list[int]
    tokens: list[int] = field(default_factory=list)
    # It is shown each step's number and exact log-probabilities [V], which are too many to keep.
    watcher: Callable[[int, Tensor], None] | None = None
    lead: int = 0  # This many of the prompt's last tokens are scored too, as further samples of the noise.
    top_ids: Tensor = field(init=False)  # [lead + steps, TOP_TOKENS]
    top_logprobs: Tensor = field(init=False)
    routing: Routing = field(default_factory=Routing)
    rounding: dict[str, Distances] = field(default_factory=dict)  # by precision: [shifts, lead + steps]
    flips: dict[str, list[float]] = field(default_factory=dict)
    wide_flips: dict[str, list[float]] = field(default_factory=dict)
    reruns: dict[str, Rerun] = field(default_factory=dict)
    directions: dict[str, bytes] = field(default_factory=dict)
    worst_error: float = 0.0  # in any one of the likely tokens' log-probabilities
    may_shift: bool = True

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.tokens)

    def score_exactly(self, model: Any) -> None:
        tops, step = [], -self.lead
        with self.routing.recorded(model):
            for [piece] in score_in_pieces(model, self.prompt, self.tokens, lead=self.lead):
                tops.append(piece.topk(min(TOP_TOKENS, piece.shape[1])))
                for logprobs in piece:
                    if self.watcher and step >= 0:
                        self.watcher(step, logprobs)
                    step += 1
        self.top_logprobs, self.top_ids = (torch.cat(each) for each in zip(*tops, strict=True))

    def confirm_shift(self, model: Any, shift: int) -> None:
        """Some models depend on absolute positions only far into a text, where no short probe reaches."""
        if traits_of(model).shifts and not traits_of(model).rounds_to_fp8:
            with self.routing.held(model, 1, ""):
                moved = (self._logprobs(model, [shift]) - self.top_logprobs).abs().max()
            self.may_shift = bool(moved <= MOVED_BY_ROUNDING)

    def confirm_window(self, model: Any) -> None:
        """In some models only the cache knows of the window, and a whole pass sees past it."""
        if traits_of(model).rounds_to_fp8:
            return
        with self.routing.held(model, 1, ""):
            cached = last_step_through_the_cache(model, self.prompt + self.tokens[:-1])
        gap = 0.0 if cached is None else float((cached[self.top_ids[-1]] - self.top_logprobs[-1]).abs().max())
        if gap > MOVED_BY_ROUNDING:
            raise GaudiModelsError(
                f"transformers' {type(model).__name__} disagrees with itself past its window: its cache and its "
                f"forward pass are {gap:.2g} apart in a log-probability, so it is no reference"
            )

    def measure_rounding(self, model: Any, precision: str, shifts: Sequence[int]) -> None:
        found = []
        for copies in self._batches(model, len(shifts)):
            with self.routing.held(model, len(copies), precision):
                found.append(self._distances(model, shifts[copies.start : copies.stop], precision))
        self.rounding[precision] = numpy.concatenate(found)
        if precision != "float32" and not traits_of(model).rounds_to_fp8:
            is_coarse = "_scores" in precision or getattr(model, "rounds_coarsely", False)
            with SplitProducts():
                logprobs, exact = self._logprobs(model, [0])[0, self.lead :], self.top_logprobs[self.lead :]
            gaps = list(map(brief, distances(exact, logprobs, precision)))
            self.reruns[precision] = Rerun(gaps, packed(logprobs - exact), is_coarse)

    def measure_directions(self, model: Any, directions: Sequence[Direction]) -> None:
        def score() -> Tensor:
            with self.routing.held(model, 1, ""):
                return self._logprobs(model, [0])[0]

        found = moves(model, directions, score, self.top_logprobs)
        self.directions = {name: packed(move[self.lead :]) for name, move in found}

    def measure_flips(self, model: Any) -> None:
        for precision, rounding in self.rounding.items():
            found = []
            for copies in self._batches(model, len(FLIPS)):
                with self.routing.flipped(model, copies, precision):
                    found.append(self._distances(model, [0] * len(copies), precision))
            # Costs within ordinary rounding are left out, so that only the steps at stake are excused. A wider tie
            # falls the other way too seldom to move a row's mean, so only its large costs count.
            least = numpy.array([[rounding.mean() if flip.is_usual else rounding.max()] for flip in FLIPS])
            costs = numpy.concatenate(found)[:, self.lead :]
            costs, is_wide = numpy.where(costs > least, costs, 0.0), numpy.array([flip.is_wide for flip in FLIPS])
            near, wide = costs[~is_wide].max(0), costs[is_wide].max(0)
            self.flips[precision] = list(map(_brief, near))
            self.wide_flips[precision] = list(map(_brief, numpy.where(wide > near, wide, 0.0)))

    def finish(self, text: str, finish_reason: str) -> ReferenceRow:
        noise = {
            precision: Noise(
                _brief(found[:, self.lead :].mean()),
                _brief(found.max()),
                self.flips.get(precision, []),
                self.reruns.get(precision),
                self.wide_flips.get(precision, []),
            )
            for precision, found in self.rounding.items()
        }
        top = [
            {token: round(logprob, 5) for token, logprob in zip(ids, logprobs, strict=True)}
            for ids, logprobs in zip(self.top_ids.tolist(), self.top_logprobs.tolist(), strict=True)
        ]
        return ReferenceRow(
            self.prompt,
            self.tokens,
            text,
            finish_reason,
            noise,
            top[self.lead :],
            self.directions,
            self.routing.experts_from(),
        )

    def _batches(self, model: Any, copies: int) -> Iterator[range]:
        size = copies_at_once(model, self.length, self.lead + len(self.tokens))
        return (range(copies)[start : start + size] for start in range(0, copies, size))

    def _logprobs(self, model: Any, shifts: Sequence[int]) -> Tensor:
        """Returns those of the likely tokens: [shifts, lead + steps, TOP_TOKENS]."""
        picked, done = [], 0
        for piece in score_in_pieces(model, self.prompt, self.tokens, shifts, self.lead, self.may_shift):
            picked.append(piece.gather(2, self.top_ids[done : done + piece.shape[1]].expand(len(shifts), -1, -1)))
            done += piece.shape[1]
        return torch.cat(picked, 1)

    def _distances(self, model: Any, shifts: Sequence[int], precision: str) -> Distances:
        logprobs = self._logprobs(model, shifts)
        self.worst_error = max(self.worst_error, float((logprobs - self.top_logprobs).abs().max()))
        return distances(self.top_logprobs, logprobs, precision)


class ReferenceModel:
    """Passes over a list of items, with one model in memory at a time."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        label: str,
        by_layer: bool | None = None,
        fp8: Fp8Rounding | None = None,
        adapter: str = "",
        budget: float = DIRECTIONS_BUDGET,
    ) -> None:
        """`by_layer` holds one layer at a time; left out, it is used when the model does not fit.

        Past the `budget`, neighbouring layers share a direction.
        """
        self._budget = budget
        self._checkpoint, self._fp8, self._adapter = checkpoint, fp8, adapter
        self._label, self._asked_by_layer = label, by_layer
        self._traits: Traits | None = None

    @cached_property
    def _by_layer(self) -> bool:
        return not fits_in_memory(self._checkpoint) if self._asked_by_layer is None else self._asked_by_layer

    def run(
        self, what: str, work: Callable[[Any, Any], Any], items: Sequence[Any], how: Precision = EXACT
    ) -> list[Any]:
        if not self._traits and how != EXACT:
            self.run("probing", work, [])
        label = self._label + (", layer by layer" if self._by_layer else "")
        with blamed_on_the_reference(f"run {self._checkpoint.folder}"):
            model = self._load(how)
            is_large = self._checkpoint.architecture.weight_count > _WORTH_COLLECTING
            with contextlib.ExitStack() as modes:
                if is_large and prefers_onednn() and not self._by_layer:  # oneDNN keeps memory for each shape.
                    modes.enter_context(OneDnnProducts())
                if is_large and is_slow(how.dtype):
                    modes.enter_context(SplitProducts(1))
                return [work(item, model) for item in progress(items, f"{label}: {what}")]

    def _load(self, how: Precision) -> Any:
        if self._checkpoint.architecture.weight_count > _WORTH_COLLECTING:
            gc.collect()
        attention = "sdpa" if self._fp8 else how.attention
        model = load_reference(self._checkpoint, how.dtype, attention, self._by_layer, self._adapter)
        model.traits = self._traits = self._traits or replace(traits_of(model), rounds_to_fp8=bool(self._fp8))
        how.install(model, self._checkpoint)
        if self._fp8:
            self._fp8.install(model, rounds_scores=how.attention == "eager")
        return model

    def measure(
        self,
        rows: Sequence[Row],
        shifts: Shifts,
        by_band: Sequence[Row] = (),
        directed: bool = True,
        only_scored: Sequence[Row] = (),
    ) -> None:
        """The rows that are also in `by_band` get the fewest directions. Further rows, `only_scored`, get no noise."""
        most: dict[Row, float] = {}  # directions
        if directed and not self._fp8:  # A nudge would be lost among its steps.
            is_short = sum(len(row.tokens) for row in rows) < _STEPS_WORTH_A_LAYER
            banded = rows if is_short else by_band
            fine = cheapest([row for row in rows if row not in banded])
            work = self._checkpoint.architecture.weight_count * sum(row.length + _PASS_TOKENS for row in fine)
            most = dict.fromkeys(cheapest(banded), 0.0) | dict.fromkeys(fine, self._budget / max(work, 1))
        directions = cache(directions_of)

        def score(row: Row, model: Any) -> None:
            row.score_exactly(model)
            if row in only_scored:
                return
            row.confirm_window(model)
            row.confirm_shift(model, max((shift for each in shifts.values() for shift in each), default=0))
            if row in most:
                row.measure_directions(model, directions(model, most[row]))

        self.run("scoring", score, [*rows, *only_scored])
        directions.cache_clear()  # It holds the model.
        for row in rows if self._fp8 else ():
            # Under FP8 most choices of expert are near ties. Excusing them would blind the gate, so they are noise.
            row.routing = Routing()
        for precision, each in shifts.items():
            rerun = partial(Row.measure_rounding, precision=precision, shifts=each)
            self.run(f"noise in {precision}", rerun, rows, PRECISIONS[precision])
        if rows[0].routing.has_experts:
            self.run("near ties", Row.measure_flips, rows)


def cheapest(rows: Sequence[Row], enough: int = _DIRECTED_STEPS) -> list[Row]:
    """Returns the rows with the most steps for their length, until there are enough steps."""
    chosen, steps = [], 0
    for row in sorted(rows, key=lambda row: (row.length + _PASS_TOKENS) / len(row.tokens)):
        if steps < enough and row.length <= _LONGEST_DIRECTED:
            chosen.append(row)
            steps += len(row.tokens)
    return chosen


def _brief(value: float) -> float:
    return float(f"{value:.3g}")
