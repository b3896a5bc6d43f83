"""Naming the place in one of our own families, where each point's meaning is known and attention can be read out."""

import itertools
from dataclasses import replace

import torch

from gaudi_models.base.distance import NOT_FINITE
from gaudi_models.runtime.models.config import ModelConfig
from gaudi_models.triage.locate import operations as op
from gaudi_models.triage.locate.compare import Comparison, Layout
from gaudi_models.triage.locate.operations import Place, Point
from gaudi_models.triage.locate.readout import Query, explain
from gaudi_models.triage.locate.recorder import Values
from gaudi_models.triage.locate.reference import Expected
from gaudi_models.triage.locate.traced import Recorded, TracedRun
from gaudi_models.triage.trace.flags import score_flags

_INSIDE_ATTENTION = (op.ROTATED_QUERIES, op.ROTATED_KEYS, op.CACHED_KEYS, op.CACHED_VALUES)


class UsualPlaces:
    survey = None

    def __init__(self, run: TracedRun, recorded: Recorded, config: ModelConfig) -> None:
        self._run, self.recorded, self._config, self.layers = run, recorded, config, config.num_layers
        # Only our engine shows its rotated queries.
        ours = any(Point(0, op.ROTATED_QUERIES) in values for values in recorded.ranks[0].values())
        self.layout = Layout(op.usual_points(self.layers), run.options.dtype, config.head_dim, ours, run.fp8)

    def name(self, point: Point) -> str:
        return point.operation

    def place(self, worst: Comparison, position: int, comparisons: list[Comparison], expected: Expected) -> Place:
        (layer, operation), run, text = worst.point, self._run, self.recorded.texts[worst.row]
        skipped = self._skipped_before(worst.point, {each.point for each in comparisons}, expected.exact)
        facts = [f"{', '.join(skipped)} could not be compared, and may be the cause"] if skipped else []
        # FP8's attention weights are too noisy to be read.
        readable = run.reads_attention(position, text.prompt) and not (run.fp8 or self._config.fused_qkv)
        if operation == op.ATTENTION and readable and not (worst.misshapen or skipped):
            operation, shown = self._read_attention(worst, position)
            facts.append(shown)
            if operation == op.SCORES and worst.errors[position] < NOT_FINITE:  # Rounding makes no NaN.
                facts += self._large_scores(layer, expected.exact)
        return Place(layer if 0 <= layer < self.layers else None, operation, facts)

    def _skipped_before(self, point: Point, compared: set[Point], exact: Values) -> list[str]:
        """Returns the operations since the last one compared that the engine does not call as modules."""
        earlier = list(itertools.takewhile(lambda each: each != point, self.layout.points))
        skipped = list(itertools.takewhile(lambda each: each not in compared, reversed(earlier)))
        return [each.operation for each in skipped[::-1] if each in exact and each.operation not in _INSIDE_ATTENTION]

    def _read_attention(self, worst: Comparison, position: int) -> tuple[str, str]:
        layer, head_dim, text = worst.point.layer, self._config.head_dim, self.recorded.texts[worst.row]
        window = self._config.windows[layer]
        query = Query(layer, position, max(0, position - window + 1) if window else 0, head_dim)
        found = self._run.attention_weights(query, worst.row, worst.rank or 0)[query.point][position]
        # Later layers now get nonsense, and the engine's routing there means nothing.
        earlier = {point: values for point, values in text.engine.items() if point.layer < layer}
        [wanted] = self._run.expected({worst.row: replace(text, kept={position}, engine=earlier)}, query).values()
        exact, *noisy = (each[query.point][position][worst.columns] for each in (wanted.exact, *wanted.noisy))
        by_head = (each.unflatten(-1, (-1, head_dim)) for each in (found, exact, torch.stack(noisy)))
        return explain(next(by_head), next(by_head), next(by_head), self._run.options.dtype)

    def _large_scores(self, layer: int, exact: Values) -> list[str]:
        head_dim = self._config.head_dim
        q, k = (
            torch.stack(list(exact[Point(layer, operation)].values())).unflatten(1, (-1, head_dim)).transpose(0, 1)
            for operation in (op.ROTATED_QUERIES, op.ROTATED_KEYS)
        )
        largest = (q @ k.repeat_interleave(len(q) // len(k), 0).mT).tril().abs().max().item()
        largest *= self._config.attention_scale or head_dim**-0.5
        return [f"they reach {largest:.0f}, {flag}" for flag in score_flags(largest, self._run.options.dtype)]
