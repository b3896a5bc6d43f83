"""Two runs as Markdown tables, for a pull request: before and after, or a GPU and a Gaudi."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gaudi_models.errors import GaudiModelsError
from gaudi_models.suite.evidence import spell
from gaudi_models.suite.outcome import Status
from gaudi_models.triage.report import figures
from gaudi_models.triage.report.markup import table, text
from gaudi_models.triage.report.run import RED, Result, Run
from gaudi_models.triage.software import changed_values

_OF_THE_DEVICE = ("hpu_mode", "emulated_card")
_JUDGED = (Status.PASS, Status.KNOWN, *RED)
_SHOWN = 30

Pair = tuple[Result, Result]


@dataclass(frozen=True)
class SideBySide:
    a: Run
    b: Run
    pairs: list[Pair]

    @classmethod
    def of(cls, a: Run, b: Run) -> "SideBySide":
        """A Gaudi's cases name a mode and a GPU's do not, so a case with no equal meets its namesakes without those."""
        exact, namesakes = {each.key: each for each in a.results}, defaultdict(list)
        for each in a.results:
            namesakes[_without_device(each)].append(each)
        pairs = [
            (one, other)
            for other in b.results
            if other.checkpoint
            for one in ([exact[other.key]] if other.key in exact else namesakes[_without_device(other)])
            if one.axes.get("hpu_mode", "") in ("", other.axes.get("hpu_mode")) or "hpu_mode" not in other.axes
        ]
        if not pairs:
            raise GaudiModelsError("the two runs have no case in common; run the same selection on both")
        return cls(a, b, pairs)

    @property
    def worse(self) -> bool:
        return any(one.status is Status.PASS and other.status is Status.REGRESSION for one, other in self.pairs)

    def markdown(self) -> str:
        sides = [
            (name, run.title, "; ".join(run.hardware), run.started[:16], run.commit)
            for name, run in (("A", self.a), ("B", self.b))
        ]
        lines = table(("", "Run", "Device", "Started, UTC", "Commit"), sides)[1:]
        if versions := changed_values(self.a.software, self.b.software):
            more = [f"{len(versions) - _SHOWN} more"] * (len(versions) > _SHOWN)
            lines += [f"Versions that differ: {text('; '.join(versions[:_SHOWN] + more))}", ""]
        for title, header, rows in (
            ("Accuracy", ("Checkpoint", "Measure", "Pass, A", "Pass, B", "Error, A", "Error, B"), self._accuracy()),
            ("Verdicts that differ", ("Case", "A", "B"), self._verdicts()),
            ("Speed", ("Case", "Figure", "A", "B", "B's speed over A's"), self._speeds()),
            ("lm-eval, with 95% intervals", ("Case", "Task", "A", "B", "Reference"), self._scores()),
        ):
            if found := list(rows):
                lines += [f"### {title}", *table(header, found)]
        paired = [{pair[side].key for pair in self.pairs} for side in (0, 1)]
        alone = [
            sum(bool(r.checkpoint) and r.key not in keys for r in run.results)
            for run, keys in zip((self.a, self.b), paired, strict=True)
        ]
        lines.append(
            "Error is the worst row's mean distance from the fp32 reference, and the most of a limit that was used."
        )
        return "\n".join([*lines, f"Left out, since the other run lacks them: {alone[0]} cases of A, {alone[1]} of B."])

    def _accuracy(self) -> Iterator[Sequence[str]]:
        groups = defaultdict(list)
        for one, other in self.pairs:
            if one.gate == "outputs" and one.status in _JUDGED and other.status in _JUDGED:
                rounded = ", rounded scores" * ("softmax" in one.axes)
                groups[f"{one.checkpoint}, {one.axes.get('dtype')}{rounded}"].append((one, other))
        for name, pairs in sorted(groups.items()):
            sides = [list({each.key: each for each in side}.values()) for side in zip(*pairs, strict=True)]
            measures = {found.measure for side in sides for each in side if (found := each.evidence.accuracy)}
            passes = (f"{sum(each.status is Status.PASS for each in side)} of {len(side)}" for side in sides)
            yield name, ", ".join(measures), *passes, *map(_error, sides)

    def _verdicts(self) -> Iterator[Sequence[str]]:
        differing = [(one, other) for one, other in self.pairs if one.status is not other.status]
        for one, other in differing[:_SHOWN]:
            yield (
                _name(one, other),
                *(each.status.value + f": {each.summary}" * (each.status is not Status.PASS) for each in (one, other)),
            )
        if len(differing) > _SHOWN:
            yield f"and {len(differing) - _SHOWN} more", "", ""

    def _speeds(self) -> Iterator[Sequence[str]]:
        for one, other in self.pairs:
            if (a := one.evidence.speed) and (b := other.evidence.speed):
                alike = a.batch_size == b.batch_size and a.imported == b.imported
                for name, figure, power in (
                    ("first token, ms", figures.first_token_ms, -1),
                    ("decode, tokens/s", figures.tokens_per_second, 1),
                ):
                    before, after = figure(a), figure(b)
                    overlap = before.low <= after.high and after.low <= before.high
                    ratio = f"{(after.middle / before.middle) ** power:.2f}" + ", and the ranges overlap" * overlap
                    yield _name(one, other), name, before.text(), after.text(), ratio if alike else "other workloads"

    def _scores(self) -> Iterator[Sequence[str]]:
        for one, other in self.pairs:
            theirs = {(score.task, score.metric): score for score in other.evidence.scores}
            for a in one.evidence.scores:
                if b := theirs.get((a.task, a.metric)):
                    scores = figures.percent(a).text(), figures.percent(b).text(), f"{figures.reference_percent(a):.1f}"
                    yield _name(one, other), f"{a.task} {a.metric}", *scores


def _without_device(result: Result) -> tuple[str, ...]:
    words = [result.axes.get(axis) for axis in _OF_THE_DEVICE]
    return result.gate, *(word for word in result.id.split("-") if word not in words)


def _name(one: Result, other: Result) -> str:
    return max(one.name, other.name, key=len)


def _error(results: Sequence[Result]) -> str:
    found = [each.evidence.accuracy for each in results if each.evidence.accuracy]
    if not found:
        return ""
    load = max(each.load for each in found)
    return f"{spell(max(each.mean for each in found))} ({f'{load:.0%}' if load < 1e3 else 'far over'})"
