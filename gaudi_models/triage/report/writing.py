"""A run's report folder."""

import subprocess
import time
from datetime import datetime, timezone
from pathlib import Path

from gaudi_models.files import write_atomically
from gaudi_models.suite.target import Target
from gaudi_models.triage.report import history
from gaudi_models.triage.report.changes import changes_since
from gaudi_models.triage.report.junit import junit_xml
from gaudi_models.triage.report.page import html_page
from gaudi_models.triage.report.run import FILE, Result, Run, write_run
from gaudi_models.triage.report.summary import summary_markdown
from gaudi_models.triage.software import installed_versions


def finished_run(target: Target, started: float, results: list[Result], project: Path) -> Run:
    """`started` is from `time.time()`."""
    when = datetime.fromtimestamp(started, timezone.utc).isoformat(timespec="milliseconds")
    seconds, engine = round(time.time() - started, 1), target.engine.name
    return Run(when, seconds, target.device, engine, installed_versions(), results, _commit(project))


def write_report(folder: Path, run: Run, earlier: Run | None = None) -> Path:
    """Saves the run, then shows it. With no `earlier`, the folder's history supplies one."""
    write_run(folder / FILE, run)
    history.keep(folder, run)
    return render_report(folder, run, earlier, folder)


def render_report(folder: Path, run: Run, earlier: Run | None, home: Path) -> Path:
    """`home` holds the history. Returns the page."""
    earlier = earlier or history.earlier_run(home, run)
    changes = changes_since(run, earlier)
    write_atomically(folder / "junit.xml", junit_xml(run))
    write_atomically(folder / "summary.md", summary_markdown(run, earlier, changes))
    write_atomically(folder / "report.html", html_page(run, earlier, changes, history.runs_before(home, run)))
    return folder / "report.html"


def _commit(project: Path) -> str:
    try:
        words = ["git", "describe", "--always", "--dirty"]
        return subprocess.run(words, cwd=project, capture_output=True, text=True, timeout=10).stdout.strip()
    except (OSError, subprocess.TimeoutExpired):
        return ""
