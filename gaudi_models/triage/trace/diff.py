"""Two traces side by side: from two devices, two dtypes or two software releases."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from gaudi_models.triage.software import changed_values
from gaudi_models.triage.trace.flags import named_tensors
from gaudi_models.triage.trace.record import LayerTrace, PassTrace, TensorStats, Trace
from gaudi_models.triage.trace.text import costs_line

# Relative differences that rounding explains. With no reference at hand, these are rules of thumb.
TOLERANCES = {"float32": 2e-3, "bfloat16": 0.1}
_WEIGHT_TOLERANCES = {"float32": 1e-4, "bfloat16": 0.01}


@dataclass(frozen=True)
class Difference:
    name: str
    size: float  # as a share of the first trace's tensor
    limit: float
    figures: str

    @property
    def too_large(self) -> bool:
        return self.size > self.limit

    def __str__(self) -> str:
        return f"{'!' if self.too_large else ' '} {self.name:<52} {self.size:8.1e}  {self.figures}"


@dataclass(frozen=True)
class TraceDiff:
    context: list[str]
    differences: list[Difference]  # weights only where they differ

    @property
    def first(self) -> Difference | None:
        return next((each for each in self.differences if each.too_large), None)


def diff_traces(a: Trace, b: Trace, tolerance: float | None = None) -> TraceDiff:
    dtype = "float32" if a.dtype == b.dtype == "float32" else "bfloat16"
    limit, context = tolerance or TOLERANCES[dtype], list(_context(a, b))
    same_shards = len(a.ranks) == len(b.ranks)
    differences: list[Difference] = []
    # Hidden states are whole on every rank, so with unlike shards each rank of `b` is held to the first of `a`.
    for number, other in enumerate(b.ranks):
        one, prefix = a.ranks[number if same_shards else 0], f"rank {number}, " * (len(b.ranks) > 1)
        weights = {stats.name: stats for stats in one.weights if same_shards}
        found = [
            _compare(prefix + stats.name, weights[stats.name], stats, _WEIGHT_TOLERANCES[dtype])
            for stats in other.weights
            if stats.name in weights
        ]
        differences += [each for each in found if each.too_large]
        for before, after in zip(one.passes, other.passes, strict=False):
            if before.token_ids != after.token_ids:
                context += [f"from {after.name} on, the two ran on other tokens and are not compared"] * (number == 0)
                break
            found = list(_compare_passes(prefix, before, after, limit, same_shards))
            differences += [each for each in found if number == 0 or each.too_large]
    return TraceDiff(context, differences)


def _context(a: Trace, b: Trace) -> Iterator[str]:
    def facts(trace: Trace) -> dict[str, str]:
        place = {"hardware": trace.ranks[0].device, "ranks": str(len(trace.ranks))}
        return {"model": trace.model, "checkpoint": trace.fingerprint} | place | trace.options | trace.software

    yield from changed_values(facts(a), facts(b))
    yield from (f"{label}: {costs_line(trace.ranks[0].costs)}" for label, trace in (("A", a), ("B", b)))
    if len(a.ranks) != len(b.ranks):
        yield "weights and attention scores are not compared, since the shards differ"


def _compare_passes(prefix: str, a: PassTrace, b: PassTrace, limit: float, same_shards: bool) -> Iterator[Difference]:
    causes = {
        f"{b.name}, layer {index}, attention output": _causes(
            f"{prefix}{b.name}, layer {index}", *pair, limit, same_shards
        )
        for index, pair in enumerate(zip(a.layers, b.layers, strict=False))
    }
    earlier = dict(named_tensors(a))
    for name, stats in named_tensors(b):
        yield from causes.get(name, [])
        # Whether logits were trimmed decides which tokens the final norm sees; the logits tell the same.
        if name in earlier and stats.name != "final norm":
            yield _compare(prefix + name, earlier[name], stats, limit)


def _causes(layer: str, a: LayerTrace, b: LayerTrace, limit: float, same_shards: bool) -> list[Difference]:
    """What differs that would explain the layer's outputs."""
    figures = [(f"eps of {y.weight.name}", x.eps, y.eps, 0.0) for x, y in zip(a.norms, b.norms, strict=False)]
    if same_shards:
        figures.append(("largest attention score", a.attention.largest_score, b.attention.largest_score, limit))
    found = (Difference(f"{layer}, {what}", _share(x, y), most, f"{x:.5g} → {y:.5g}") for what, x, y, most in figures)
    return [each for each in found if each.too_large]


def _compare(name: str, a: TensorStats, b: TensorStats, limit: float) -> Difference:
    figures = f"std {a.std:.4g} → {b.std:.4g}, largest {a.peak:.4g} → {b.peak:.4g}"
    if (a.nans, a.infs) != (b.nans, b.infs) or len(a.sketch) != len(b.sketch):
        return Difference(name, math.inf, limit, f"NaN {a.nans} → {b.nans}, Inf {a.infs} → {b.infs}")
    direction = math.dist(a.sketch, b.sketch) / (math.hypot(*a.sketch) or 1)
    return Difference(name, max(direction, _share(a.mean_size, b.mean_size)), limit, figures)


def _share(a: float, b: float) -> float:
    return abs(b - a) / (abs(a) or 1)
