"""Two traces side by side: from two devices, two dtypes or two software releases."""

import math
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from gaudi_models.devices.software import changed_values
from gaudi_models.inputs.fingerprint import same_checkpoint
from gaudi_models.triage.trace.flags import named_tensors
from gaudi_models.triage.trace.record import Norm, PassTrace, RankTrace, TensorStats, Trace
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
        return not self.size <= self.limit  # NaN is too large

    def __str__(self) -> str:
        return f"{'!' if self.too_large else ' '} {self.name:<52} {self.size:8.1e}  {self.figures}"


class TraceDiff:
    """Two traces agree only if nothing is too large and nothing is left out."""

    def __init__(self, a: Trace, b: Trace, tolerance: float | None = None) -> None:
        dtype = "float32" if a.dtype == b.dtype == "float32" else "bfloat16"
        self._a, self._b, self._same_shards = a, b, len(a.ranks) == len(b.ranks)
        self._limit, self._weight_limit = tolerance or TOLERANCES[dtype], _WEIGHT_TOLERANCES[dtype]
        self.context = list(_context(a, b))
        self.differences: list[Difference] = []  # rank 0's outputs, and whatever else is too large
        self.compared = Counter(ranks=0, passes=0, outputs=0)
        self.left_out: list[str] = []
        if not same_checkpoint(a.fingerprint, b.fingerprint, weights_only=True):
            self._leave_out("the two ran on other checkpoints")
        if not self._same_shards:
            self._compare_peaks()
        ranks = max(len(a.ranks), len(b.ranks))
        # Hidden states are whole on every rank, so with unlike shards a rank with no twin is held to the other's first.
        for number in range(ranks):
            one, other = (trace.ranks[number if number < len(trace.ranks) else 0] for trace in (a, b))
            self._compare_rank(f"rank {number}, " if ranks > 1 else "", one, other, lists_outputs=number == 0)

    @property
    def first(self) -> Difference | None:
        return next((each for each in self.differences if each.too_large), None)

    def _note(self, difference: Difference, listed: bool = False) -> None:
        if listed or difference.too_large:
            self.differences.append(difference)

    def _leave_out(self, what: str) -> None:
        if what not in self.left_out:
            self.left_out.append(what)

    def _in_both(self, what: str, a: Collection[str], b: Collection[str]) -> list[str]:
        for label, own, other in (("A", a, b), ("B", b, a)):
            if alone := [name for name in own if name not in other]:
                more = f" and {len(alone) - 1} more" if len(alone) > 1 else ""
                self._leave_out(f"{what} in {label} alone: {alone[0]}{more}")
        if not (a or b):
            self._leave_out(f"neither trace has {what}")
        return [name for name in b if name in a]

    def _compare_peaks(self) -> None:
        """A weight's largest value is the one figure that does not depend on how it is sharded."""
        a, b = _shards(self._a), _shards(self._b)
        for name in self._in_both("weights", a, b):
            if "int" in a[name][0].dtype:
                self._leave_out("packed weights, since the shards differ")
                continue
            peaks = [max(each.peak for each in shards) for shards in (a[name], b[name])]
            broken = any(each.nans or each.infs for each in (*a[name], *b[name]))
            size = math.inf if broken else _share(*peaks)
            figures = "NaN or Inf" if broken else f"largest {peaks[0]:.4g} → {peaks[1]:.4g}"
            self._note(Difference(name, size, self._weight_limit, figures))
            self.compared["weights (by their largest values, since the shards differ)"] += 1

    def _compare_rank(self, prefix: str, a: RankTrace, b: RankTrace, lists_outputs: bool) -> None:
        self.compared["ranks"] += 1
        if self._same_shards:
            ours, theirs = ({each.name: each for each in rank.weights} for rank in (a, b))
            for name in self._in_both("weights", ours, theirs):
                self._note(_compare(prefix + name, ours[name], theirs[name], self._weight_limit))
                self.compared["weights"] += 1
        self._in_both("passes", *([each.name for each in rank.passes] for rank in (a, b)))
        for index, (before, after) in enumerate(zip(a.passes, b.passes, strict=False)):
            if before.token_ids != after.token_ids:
                self._leave_out(f"from {after.name} on, the two ran on other {'tokens' if index else 'prompts'}")
                break
            self._compare_pass(prefix, before, after, lists_outputs)
            self.compared["passes"] += 1

    def _compare_pass(self, prefix: str, a: PassTrace, b: PassTrace, lists_outputs: bool) -> None:
        ours, theirs = dict(named_tensors(a)), dict(named_tensors(b))
        self._in_both("layers", *([f"layer {index}" for index in range(len(each.layers))] for each in (a, b)))
        causes = self._causes(prefix, a, b)
        for name in self._in_both("outputs", ours, theirs):
            for cause in causes.get(name, []):
                self._note(cause)
            one, other = ours[name], theirs[name]
            # Trimmed logits leave the final norm the last tokens alone, and then the logits stand for it.
            if one.name != "final norm" or (one.shape[1:2] == [1]) == (other.shape[1:2] == [1]):
                self._note(_compare(prefix + name, one, other, self._limit), lists_outputs)
                self.compared["outputs"] += 1

    def _causes(self, prefix: str, a: PassTrace, b: PassTrace) -> dict[str, list[Difference]]:
        """What would explain an output, by that output's name."""
        causes = {f"{b.name}, final norm": [_epsilon(prefix + b.name, a.final_norm, b.final_norm)]}
        for index, (one, other) in enumerate(zip(a.layers, b.layers, strict=False)):
            layer = f"{b.name}, layer {index}"
            found = [_epsilon(prefix + layer, *pair) for pair in zip(one.norms, other.norms, strict=False)]
            x, y = one.attention.largest_score, other.attention.largest_score
            if not self._same_shards:  # each rank has some of the heads
                x, y = (_largest_score(trace, b.name, index) for trace in (self._a, self._b))
            name = f"{prefix}{layer}, largest attention score"
            causes[f"{layer}, attention output"] = [
                *found,
                Difference(name, _share(x, y), self._limit, f"{x:.5g} → {y:.5g}"),
            ]
        return causes


def _context(a: Trace, b: Trace) -> Iterator[str]:
    def facts(trace: Trace) -> dict[str, str]:
        place = {"hardware": trace.ranks[0].device, "ranks": str(len(trace.ranks))}
        return {"model": trace.model} | place | trace.options | trace.software

    if not same_checkpoint(a.fingerprint, b.fingerprint):
        yield f"checkpoint: {a.fingerprint} → {b.fingerprint}"
    yield from changed_values(facts(a), facts(b))
    yield from (f"{label}: {costs_line(trace.ranks[0].costs)}" for label, trace in (("A", a), ("B", b)))


def _shards(trace: Trace) -> dict[str, list[TensorStats]]:
    shards: dict[str, list[TensorStats]] = {}
    for stats in (each for rank in trace.ranks for each in rank.weights):
        shards.setdefault(stats.name, []).append(stats)
    return shards


def _largest_score(trace: Trace, pass_name: str, layer: int) -> float:
    passes = (each for rank in trace.ranks for each in rank.passes if each.name == pass_name)
    return max((each.layers[layer].attention.largest_score for each in passes if layer < len(each.layers)), default=0)


def _epsilon(place: str, a: Norm, b: Norm) -> Difference:
    return Difference(f"{place}, eps of {b.weight.name}", _share(a.eps, b.eps), 0.0, f"{a.eps:.5g} → {b.eps:.5g}")


def _compare(name: str, a: TensorStats, b: TensorStats, limit: float) -> Difference:
    if a.nans or a.infs or b.nans or b.infs:  # the figures leave these out, so as many on both sides prove nothing
        return Difference(name, math.inf, limit, f"NaN {a.nans} → {b.nans}, Inf {a.infs} → {b.infs}")
    if a.shape[-1:] != b.shape[-1:]:
        return Difference(name, math.inf, limit, f"shape {a.shape} → {b.shape}")
    direction = math.dist(a.sketch, b.sketch) / (math.hypot(*a.sketch) or 1)
    figures = f"std {a.std:.4g} → {b.std:.4g}, largest {a.peak:.4g} → {b.peak:.4g}"
    return Difference(name, max(direction, _share(a.mean_size, b.mean_size)), limit, figures)


def _share(a: float, b: float) -> float:
    return abs(b - a) / (abs(a) or 1)
