"""Writing a run's report."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path

from gaudi_models.base.files import write_atomically
from gaudi_models.base.git import commit_of
from gaudi_models.devices.software import installed_versions
from gaudi_models.errors import GaudiModelsError
from gaudi_models.report import history
from gaudi_models.report.changes import Changes, changes_since
from gaudi_models.report.drift import with_drift
from gaudi_models.report.folder import JUNIT, PAGE, RUN_FILE, SUMMARY, claimed, mark_unfinished, now, write_each
from gaudi_models.report.junit import junit_xml
from gaudi_models.report.page import html_page
from gaudi_models.report.run_file import write_run
from gaudi_models.report.summary import summary_markdown
from gaudi_models.suite.cases.platform import Platform
from gaudi_models.suite.results import Run

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def opened_report(wanted: Path) -> Iterator[Path]:
    """A run's first step. Yields its own folder, in which every file says that it has not finished."""
    with claimed(wanted) as folder:
        try:
            mark_unfinished(folder)
        except GaudiModelsError as error:  # the run goes on, since it may find a regression
            logger.warning("the run will have no whole report: %s", error)
        yield folder


def new_run(platform: Platform, project: Path, models_file: Path | None = None) -> Run:
    """It counts as interrupted until its owner says otherwise. A models file's name stands for its engines."""
    engine = models_file.name if models_file else platform.engine.name
    run = Run(now(), 0.0, platform.device, engine, installed_versions(), [], commit_of(project), interrupted=True)
    return replace(run, deployment=platform.deployment)


def save_progress(folder: Path, run: Run) -> None:
    """So that a run that is killed outright can be resumed too."""
    with contextlib.suppress(GaudiModelsError):  # the run's end says so
        write_each(folder, {RUN_FILE: lambda path: write_run(path, run)})


def finish_report(folder: Path, run: Run, earlier: Run | None = None) -> Run:
    """Returns the run. If its report could not be written, that is among its troubles, in the files that could."""
    run = with_drift(history.with_blame(folder, run), history.runs_before(folder, run))
    try:
        write_report(folder, run, earlier)
    except GaudiModelsError as error:
        run = replace(run, troubles=[*run.troubles, f"No report: {error}"])
        save_progress(folder, run)
        with contextlib.suppress(GaudiModelsError):
            render_report(folder, run, earlier, folder)
        with contextlib.suppress(GaudiModelsError):
            history.keep(folder, run)
    return run


def write_report(folder: Path, run: Run, earlier: Run | None = None) -> Path:
    """Saves the run, then shows it. With no `earlier`, the folder's history supplies one."""
    write_each(folder, {RUN_FILE: lambda path: write_run(path, run), **_views(run, earlier, folder)})
    history.keep(folder, run)
    return folder / PAGE


def render_report(folder: Path, run: Run, earlier: Run | None, home: Path) -> Path:
    """`home` holds the history. Returns the page."""
    write_each(folder, _views(run, earlier, home))
    return folder / PAGE


def _views(run: Run, earlier: Run | None, home: Path) -> dict[str, Callable[[Path], None]]:
    @cache
    def against() -> tuple[Run | None, Changes]:
        other = earlier if earlier and earlier.results else history.earlier_run(home, run)
        return other, changes_since(run, other)

    return {
        JUNIT: lambda path: write_atomically(path, junit_xml(run)),
        SUMMARY: lambda path: write_atomically(path, summary_markdown(run, *against())),
        PAGE: lambda path: write_atomically(path, html_page(run, *against(), history.runs_before(home, run))),
    }
