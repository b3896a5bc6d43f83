"""The earlier runs in a report's folder."""

import itertools
import logging
import re
import uuid
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from gaudi_models.errors import GaudiModelsError
from gaudi_models.report.run_file import read_run, write_run
from gaudi_models.suite.cases.schedule import Past
from gaudi_models.suite.results import CUT_SHORT, OVER_BUDGET, RED, TROUBLED, Result, Run, Status

logger = logging.getLogger(__name__)

_FOLDER = "history"
_RUNS_READ = 60
_RUNS_FOR_A_BUDGET = 21


def keep(folder: Path, run: Run) -> None:
    """Named so that names sort by time, and two runs never share one."""
    stamp = re.sub(r"[^0-9T]", "", run.started.partition("+")[0])
    write_run(folder / _FOLDER / f"{stamp}-{uuid.uuid4().hex[:6]}.json", run)


def runs_before(folder: Path, run: Run) -> Iterator[Run]:
    """Of the same engine, deployment and device, newest first. A damaged one must not cost this run its report."""
    for path in sorted((folder / _FOLDER).glob("*.json"), reverse=True)[:_RUNS_READ]:
        try:
            other = read_run(path)
        except GaudiModelsError as error:
            logger.warning("left out of the history: %s", error)
            continue
        is_alike = (other.device, other.engine, other.deployment) == (run.device, run.engine, run.deployment)
        if is_alike and other.started < run.started and not other.plant:
            yield other


def earlier_run(folder: Path, run: Run) -> Run | None:
    """The latest that finished and judged at least half of this run's cases: no fragment displaces a nightly."""
    keys = {result.key for result in run.results if result.judged} or {result.key for result in run.results}
    partial = None
    for other in runs_before(folder, run):
        shared = 0 if other.interrupted else len(keys & {result.key for result in other.results if result.judged})
        if shared and 2 * shared >= len(keys):
            return other
        partial = partial or (other if shared else None)
    return partial


def latest_of_each(folder: Path, run: Run) -> dict[str, Past]:
    """By gate and id. A test that was left out has had no turn."""
    found: dict[str, Past] = {}
    for other in itertools.islice(runs_before(folder, run), _RUNS_FOR_A_BUDGET):
        for result in (each for each in other.results if each.summary != OVER_BUDGET):
            past = Past(other.started, result.seconds, result.status in (*RED, *TROUBLED))
            if result.summary == CUT_SHORT:  # It still waits for its turn, and needs longer than it had.
                past = Past("", 2 * result.seconds, False)
            found.setdefault(f"{result.gate} {result.id}", past)
    return found


def with_blame(folder: Path, run: Run) -> Run:
    """A contract test that once held tells of a change on the host. One that never has tells of our own mistake."""

    def is_broken(result: Result) -> bool:
        return result.gate == "contract" and result.status is Status.REGRESSION

    def blamed(result: Result) -> Result:
        if day := held.get(result.id):
            blame = f"it held on {day}, so suspect what has changed since, such as Gaudi's software"
        else:
            blame = "it has never held here, so suspect an assumption of gaudi-models"
        return replace(result, summary=f"{result.summary.partition('; it ')[0]}; {blame}")  # It may have been resumed.

    if not any(map(is_broken, run.results)):
        return run
    earlier = list(runs_before(folder, run))[::-1]
    held = {each.id: other.started[:10] for other in earlier for each in other.results if each.status is Status.PASS}
    return replace(run, results=[blamed(each) if is_broken(each) else each for each in run.results])
