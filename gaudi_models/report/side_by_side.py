"""Two runs as Markdown tables, for a pull request: before and after, or a GPU and a Gaudi."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gaudi_models.base.distance import spell
from gaudi_models.devices.software import changed_values
from gaudi_models.errors import GaudiModelsError
from gaudi_models.report import figures
from gaudi_models.report.markup import table, text
from gaudi_models.report.summary import judged_section
from gaudi_models.suite.results import TROUBLED, Result, Run, Status

_OF_THE_DEVICE = ("hpu_mode", "emulated_card")
_PASSING = (Status.PASS, Status.UNEXPECTED_PASS)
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
            if other.checkpoint or other.key in exact
            for one in ([exact[other.key]] if other.key in exact else namesakes[_without_device(other)])
            if one.axes.get("hpu_mode", "") in ("", other.axes.get("hpu_mode")) or "hpu_mode" not in other.axes
        ]
        if not pairs:
            problems = "".join(f" {name}: {each}" for name, run in (("A", a), ("B", b)) for each in run.problems)
            raise GaudiModelsError(f"the two runs have no case in common; run the same selection on both.{problems}")
        return cls(a, b, pairs)

    @property
    def exit_status(self) -> int:
        """1 if B is worse. Else 2 if that cannot be told."""
        green = (*_PASSING, Status.KNOWN)
        if any(one.status in green and other.status is Status.REGRESSION for one, other in self.pairs):
            return 1
        return 2 if any(self._doubts()) else 0

    def _doubts(self) -> Iterator[str]:
        for name, run in (("A", self.a), ("B", self.b)):
            yield from (f"{name}: {problem}" for problem in run.problems)
        both = [(one, other) for one, other in self.pairs if one.judged and other.judged]
        if not both:
            yield "No case was judged in both runs."
        of_a, of_b = {one.key for one, _ in both}, {other.key for _, other in both}
        # Each device selects cases of its own, so there only those that B lists can be lost.
        listed = {one.key for one, _ in self.pairs}
        expected = [each for each in self.a.results if each.key in listed or self.a.device == self.b.device]
        others = [each for each in self.b.results if each.key not in of_b]
        for what, results in (
            ("B did not judge what A did", [each for each in expected if each.judged and each.key not in of_a]),
            ("B fails what A did not judge", [each for each in others if each.status is Status.REGRESSION]),
            ("B could not run", [each for each in others if each.status in TROUBLED]),
        ):
            if results:
                yield f"{what}: {len(results)}, such as {results[0].name}."

    def markdown(self) -> str:
        sides = [
            (name, run.title, "; ".join(run.hardware), run.started[:16], run.commit)
            for name, run in (("A", self.a), ("B", self.b))
        ]
        lines = table(("", "Run", "Device", "Started, UTC", "Commit"), sides)[1:]
        if versions := changed_values(self.a.software, self.b.software):
            more = [f"{len(versions) - _SHOWN} more"] if len(versions) > _SHOWN else []
            lines += [f"Versions that differ: {text('; '.join(versions[:_SHOWN] + more))}", ""]
        for title, header, rows in (
            (
                "Accuracy",
                ("Checkpoint", "Measure", "Pass, A", "Pass, B", "Error, A", "Error, B"),
                self._accuracy(),
            ),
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
        lines.append(f"Left out, since the other run lacks them: {alone[0]} cases of A, {alone[1]} of B.")
        verdict = ("B is no worse than A", "B is worse than A", "Whether B is worse cannot be told")[self.exit_status]
        lines += ["", f"### {verdict}", *(f"- {text(doubt)}" for doubt in self._doubts())]
        for name, run in (("A", self.a), ("B", self.b)):
            lines += ["", *judged_section(f"What {name} judged", run)]
        return "\n".join(lines)

    def _accuracy(self) -> Iterator[Sequence[str]]:
        groups = defaultdict(list)
        for one, other in self.pairs:
            if one.gate == "outputs" and one.judged and other.judged:
                rounded = ", rounded scores" if "softmax" in one.axes else ""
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
                *(
                    "pass" if each.status is Status.PASS else f"{each.status.value}: {each.summary}"
                    for each in (one, other)
                ),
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
                    ratio = f"{(after.middle / before.middle) ** power:.2f}"
                    ratio += ", and the ranges overlap" if overlap else ""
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
