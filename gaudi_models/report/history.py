"""The earlier runs in a report's folder."""

import logging
import re
import uuid
from collections.abc import Iterator
from pathlib import Path

from gaudi_models.errors import GaudiModelsError
from gaudi_models.report.run_file import read_run, write_run
from gaudi_models.suite.results import Run

logger = logging.getLogger(__name__)

_FOLDER = "history"
_RUNS_READ = 60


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
