"""Scoring rows with the reference, and measuring what each precision costs on them."""

import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy
import torch
from torch import Tensor
from tqdm import tqdm

from gaudi_models.base.distance import Distances, distances
from gaudi_models.engines.protocol import TOP_TOKENS
from gaudi_models.inputs.checkpoint import Checkpoint
from gaudi_models.suite.reference.fp8 import Fp8Rounding
from gaudi_models.suite.reference.model import fits_in_memory, load_reference
from gaudi_models.suite.reference.passes import copies_at_once, score_in_pieces
from gaudi_models.suite.reference.precisions import EXACT, PRECISIONS, Precision
from gaudi_models.suite.reference.routing import Routing
from gaudi_models.suite.store.formats import Noise, ReferenceRow

_FLIPPED_COPIES = 6

Shifts = Mapping[str, Sequence[int]]  # by precision; see `passes.score`


def usual_shifts(precision: str) -> tuple[int, ...]:
    return (1, 7) if precision == "float32" else (0, 1, 7, 20)


@dataclass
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
    worst_error: float = 0.0  # in any one of the likely tokens' log-probabilities

    def score_exactly(self, model: Any) -> None:
        tops, step = [], -self.lead
        with self.routing.recorded(model):
            for [piece] in score_in_pieces(model, self.prompt, self.tokens, lead=self.lead):
                tops.append(piece.topk(TOP_TOKENS))
                for logprobs in piece:
                    if self.watcher and step >= 0:
                        self.watcher(step, logprobs)
                    step += 1
        self.top_logprobs, self.top_ids = (torch.cat(each) for each in zip(*tops, strict=True))

    def measure_rounding(self, model: Any, precision: str, shifts: Sequence[int]) -> None:
        found = []
        for copies in self._batches(model, len(shifts)):
            with self.routing.held(model, len(copies), precision):
                found.append(self._distances(model, shifts[copies.start : copies.stop], precision))
        self.rounding[precision] = numpy.concatenate(found)

    def measure_flips(self, model: Any) -> None:
        for precision, rounding in self.rounding.items():
            found = []
            for copies in self._batches(model, _FLIPPED_COPIES):
                with self.routing.flipped(model, copies, precision):
                    found.append(self._distances(model, [0] * len(copies), precision))
            costs = numpy.concatenate(found).max(0)[self.lead :]
            # Costs within ordinary rounding are left out, so that only the steps at stake are excused.
            self.flips[precision] = [_brief(cost) if cost > rounding.mean() else 0.0 for cost in costs]

    def finish(self, text: str, finish_reason: str) -> ReferenceRow:
        noise = {
            precision: Noise(_brief(found[:, self.lead :].mean()), _brief(found.max()), self.flips.get(precision, []))
            for precision, found in self.rounding.items()
        }
        top = [
            {token: round(logprob, 5) for token, logprob in zip(ids, logprobs, strict=True)}
            for ids, logprobs in zip(self.top_ids.tolist(), self.top_logprobs.tolist(), strict=True)
        ]
        return ReferenceRow(self.prompt, self.tokens, text, finish_reason, noise, top[self.lead :])

    def _batches(self, model: Any, copies: int) -> Iterator[range]:
        size = copies_at_once(model, len(self.prompt) + len(self.tokens), self.lead + len(self.tokens))
        return (range(copies)[start : start + size] for start in range(0, copies, size))

    def _distances(self, model: Any, shifts: Sequence[int], precision: str) -> Distances:
        picked, done = [], 0
        for piece in score_in_pieces(model, self.prompt, self.tokens, shifts, self.lead):
            picked.append(piece.gather(2, self.top_ids[done : done + piece.shape[1]].expand(len(shifts), -1, -1)))
            done += piece.shape[1]
        logprobs = torch.cat(picked, 1)  # [shifts, lead + steps, TOP_TOKENS]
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
    ) -> None:
        """`by_layer` holds one layer at a time; left out, it is used when the model does not fit."""
        self._checkpoint, self._fp8, self._adapter = checkpoint, fp8, adapter
        self._by_layer = not fits_in_memory(checkpoint) if by_layer is None else by_layer
        self._label = label + (", layer by layer" if self._by_layer else "")

    def run(
        self, what: str, work: Callable[[Any, Any], Any], items: Sequence[Any], how: Precision = EXACT
    ) -> list[Any]:
        gc.collect()
        dtype, attention, install = how
        model = load_reference(
            self._checkpoint, dtype, "sdpa" if self._fp8 else attention, self._by_layer, self._adapter
        )
        install(model, self._checkpoint)
        if self._fp8:
            self._fp8.install(model, rounds_scores=attention == "eager")
        return [work(item, model) for item in tqdm(items, f"{self._label}: {what}", leave=False)]

    def measure(self, rows: Sequence[Row], shifts: Shifts) -> None:
        self.run("scoring", Row.score_exactly, rows)
        for row in rows if self._fp8 else ():
            # Under FP8 most choices of expert are near ties. Excusing them would blind the gate, so they are noise.
            row.routing = Routing()
        for precision, each in shifts.items():
            work = partial(Row.measure_rounding, precision=precision, shifts=each)
            self.run(f"noise in {precision}", work, rows, PRECISIONS[precision])
        if rows[0].routing.has_experts:
            self.run("near ties", Row.measure_flips, rows)


def _brief(value: float) -> float:
    return float(f"{value:.3g}")
