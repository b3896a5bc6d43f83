"""One HTML page that needs no other file and runs no script."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from gaudi_models.base.files import printable
from gaudi_models.report import figures, plots
from gaudi_models.report.changes import Changes
from gaudi_models.report.groups import group_failures
from gaudi_models.report.judged import closing_lines
from gaudi_models.suite.results import Result, Run, Status

_HISTORY_SHOWN = 30


@dataclass(frozen=True)
class Grid:
    columns: dict[str, list[str]]  # the attention paths under each number of ranks
    rows: dict[str, dict[tuple[str, str], list[Result]]]  # by checkpoint, then column


def html_page(run: Run, earlier: Run | None, changes: Changes, past: Iterable[Run]) -> str:
    """`past` is newest first, and is read only if something was timed."""
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_visible,
    )
    timed = [result for result in run.results if result.evidence.speed]
    runs = [*reversed(list(past)[: _HISTORY_SHOWN - 1]), run] if timed else []
    return environment.get_template("page.html").render(
        run=run,
        earlier=earlier,
        changes=changes,
        groups={name: group_failures(changes.by_name[name], run.results) for name in ("new", "known")},
        grid=_grid(run.results),
        timed=[(result, _history(result, runs)) for result in timed],
        closing_lines=closing_lines(run),
        figures=figures,
        plots=plots,
        anchor=_anchor,
    )


def _visible(value: Any) -> Any:
    """A control character would vanish or reorder the text around it."""
    return printable(value) if type(value) is str else value


def _anchor(result: Result) -> str:
    return "case-" + hashlib.sha256(repr(result.key).encode()).hexdigest()[:10]


def _grid(results: Iterable[Result]) -> Grid:
    rows: dict[str, dict[tuple[str, str], list[Result]]] = defaultdict(lambda: defaultdict(list))
    for result in sorted(results, key=lambda each: (each.checkpoint, each.axes.get("dtype", ""), each.key)):
        if result.checkpoint:
            rows[result.checkpoint][result.axes.get("world_size", ""), result.axes.get("attention", "")].append(result)
    columns = defaultdict(list)
    for ranks, attention in sorted({column for row in rows.values() for column in row}):
        columns[ranks].append(attention)
    return Grid(columns, rows)


def _history(result: Result, runs: Iterable[Run]) -> plots.Plot:
    speed = result.evidence.speed
    assert speed
    points = [
        (run.started, figures.tokens_per_second(then), each.status is Status.REGRESSION)
        for run in runs
        for each in run.results
        if each.key == result.key and (then := each.evidence.speed) and then.batch_size == speed.batch_size
    ]
    recorded = speed.thresholds.get("decode")
    return plots.history(points, speed.batch_size / recorded if recorded else None)
