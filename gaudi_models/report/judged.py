"""What a run judged and what it did not. Every report, summary and table ends with these lines."""

from collections import Counter
from collections.abc import Iterator, Sequence

from gaudi_models.report.edges import edge_lines
from gaudi_models.suite.results import RED, Result, Run, Status

_REASONS_SHOWN = 20


def closing_lines(run: Run) -> list[str]:
    judged = [each for each in run.results if each.judged]
    left = [each for each in run.results if not each.judged]
    counts = [each.evidence.judged for each in judged]
    rows, steps = sum(each.rows for each in counts), sum(each.steps for each in counts)
    rows_left = sum(each.evidence.judged.rows_left for each in run.results)
    steps_left = sum(each.evidence.judged.steps_left for each in run.results)
    reasons = list(_reasons(run, left))
    if len(reasons) > _REASONS_SHOWN:
        reasons[_REASONS_SHOWN:] = [f"and {len(reasons) - _REASONS_SHOWN} more reasons, which run.json holds"]
    unreached = f"; {_some(run.unreached, 'test')} not reached" if run.unreached else ""
    return [
        *run.problems,
        *(f"{each.id}: {each.summary}." for each in run.results if each.gate == "contract" and each.status in RED),
        *(
            f"Drift in {each.id}: {speed.drift}."
            for each in run.results
            if (speed := each.evidence.speed) and speed.drift
        ),
        *(["Edges reached:", *edges] if (edges := [f"- {line}" for line in edge_lines(run)]) else []),
        f"Judged: {_amounts(judged, rows, steps)}.",
        f"Not judged: {_amounts(left, rows_left, steps_left)}{unreached}.",
        *(f"- {reason}" for reason in reasons),
    ]


def _amounts(results: Sequence[Result], rows: int, steps: int) -> str:
    cases = sum(each.is_case for each in results)
    others = f"; {_some(len(results) - cases, 'other test')}" if len(results) > cases else ""
    return f"{_some(cases, 'case')}, {_some(rows, 'row')}, {_some(steps, 'step')}{others}"


def _reasons(run: Run, left: Sequence[Result]) -> Iterator[str]:
    for (status, why), count in Counter((each.status, each.summary) for each in left).most_common():
        skipped = "skipped, " if status in (Status.NOT_RUN, Status.UNAVAILABLE) else ""
        yield f"{count} {skipped}{status.value}: {' '.join(why.split())}"
    partly = Counter(why for each in run.results for why in dict.fromkeys(each.evidence.judged.reasons))
    for why, count in partly.most_common():
        yield f"part of {_some(count, 'case')}: {why}"
    if uncounted := sum(each.judged and each.is_case and not each.evidence.judged.rows for each in run.results):
        yield f"{_some(uncounted, 'case')} gave a verdict with no count of rows"


def _some(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
