"""Every run leaves a report."""

import contextlib
import itertools
import time
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import pytest
from filelock import FileLock, Timeout

from gaudi_models.errors import GaudiModelsError, without_secrets
from gaudi_models.files import prepare_folder
from gaudi_models.plugin.plan import PLAN
from gaudi_models.plugin.results import worker_died
from gaudi_models.plugin.verdicts import RESULT_ATTRIBUTE
from gaudi_models.records import from_plain
from gaudi_models.suite.outcome import Status
from gaudi_models.triage.report.run import FILE, Result, Run, write_run
from gaudi_models.triage.report.writing import write_report

_DETAILS_KEPT = 8000  # characters
_SECONDS_BETWEEN_SAVES = 30


def pytest_configure(config: pytest.Config) -> None:
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(_Report(config))


class _Report:
    def __init__(self, config: pytest.Config) -> None:
        self._config, self._started = config, time.time()
        self._results: dict[str, Result] = {}
        self._plan, self._last_line, self._saved = config.stash[PLAN], "", 0.0

    @cached_property
    def _folder(self) -> Path:
        """A run that finds the folder in use takes one inside it."""
        wanted = self._plan.report_folder
        for folder in itertools.chain([wanted], (wanted / f"beside-{number}" for number in itertools.count(1))):
            prepare_folder(folder)
            with contextlib.suppress(Timeout):
                self._config.add_cleanup(FileLock(folder / ".lock", timeout=0).acquire().lock.release)
                break
        return folder

    @cached_property
    def _empty_run(self) -> Run:
        return self._plan.run_of([], self._started, self._config.rootpath)

    def _run(self, interrupted: bool) -> Run:
        results, seconds = [*self._plan.resumed, *self._results.values()], round(time.time() - self._started, 1)
        return replace(self._empty_run, results=results, seconds=seconds, interrupted=interrupted)

    def pytest_runtest_logfinish(self) -> None:
        """So that a run that is killed outright can be resumed too."""
        if time.time() > self._saved + _SECONDS_BETWEEN_SAVES:
            self._saved = time.time()
            with contextlib.suppress(GaudiModelsError, OSError):  # said once, at the end
                write_run(self._folder / FILE, self._run(interrupted=True))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        so_far = self._results.get(report.nodeid)
        if (report.when == "call" or not report.passed) and (so_far is None or so_far.status is Status.PASS):
            result = _result(report)
            texts: dict[str, Any] = {name: without_secrets(getattr(result, name)) for name in ("summary", "details")}
            self._results[report.nodeid] = replace(result, seconds=round(report.duration, 2), **texts)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            details = report.longreprtext[-_DETAILS_KEPT:]
            self._results[report.nodeid] = Result(report.nodeid, "test", "ERROR", "could not be collected", details)

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        if not (self._results or self._plan.resumed) or self._config.option.collectonly:
            return
        ended = (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.NO_TESTS_COLLECTED)
        try:
            page = write_report(self._folder, self._run(exitstatus not in ended), self._plan.earlier)
            self._last_line = f"Report: {page}"
        except (GaudiModelsError, OSError) as error:  # the verdicts stand
            self._last_line = f"No report: {error}"

    @pytest.hookimpl(trylast=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._last_line:
            terminalreporter.line(self._last_line)


def _result(report: pytest.TestReport) -> Result:
    found: Result | None = from_plain(Result, plain) if (plain := getattr(report, RESULT_ATTRIBUTE, None)) else None
    if found and report.failed and found.status is Status.UNAVAILABLE:  # this run may leave nothing out
        return replace(found, status_name="ERROR")
    if found and not (report.failed and found.status is Status.PASS):
        return found
    if worker_died(report):
        return Result(report.nodeid, "test", "ERROR", report.longreprtext)
    if report.passed:
        return Result(report.nodeid, "test", "PASS", "")
    if report.skipped:
        reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else getattr(report, "wasxfail", "")
        return Result(report.nodeid, "test", "NOT_RUN", reason.removeprefix("Skipped: "))
    crash = getattr(getattr(report.longrepr, "reprcrash", None), "message", report.longreprtext)
    return Result(report.nodeid, "test", "REGRESSION", crash.partition("\n")[0], report.longreprtext[-_DETAILS_KEPT:])
