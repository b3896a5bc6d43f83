"""Every run leaves a report."""

import time
from dataclasses import replace
from typing import Any

import pytest

from gaudi_models.errors import GaudiModelsError
from gaudi_models.plugin.options import PLAN
from gaudi_models.plugin.verdicts import RESULT_ATTRIBUTE
from gaudi_models.records import from_plain
from gaudi_models.suite.outcome import Status
from gaudi_models.triage.report.run import Result
from gaudi_models.triage.report.writing import finished_run, write_report

_DETAILS_KEPT = 8000  # characters


def pytest_configure(config: pytest.Config) -> None:
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(_Report(config))


class _Report:
    def __init__(self, config: pytest.Config) -> None:
        self._config, self._started = config, time.time()
        self._results: dict[str, Result] = {}
        self._last_line = ""

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        so_far = self._results.get(report.nodeid)
        if (report.when == "call" or not report.passed) and (so_far is None or so_far.status is Status.PASS):
            self._results[report.nodeid] = replace(_result(report), seconds=round(report.duration, 2))

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            details = report.longreprtext[-_DETAILS_KEPT:]
            self._results[report.nodeid] = Result(report.nodeid, "test", "ERROR", "could not be collected", details)

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        plan = self._config.stash[PLAN]
        if not self._results or self._config.option.collectonly:
            return
        run = finished_run(plan.selection.target, self._started, list(self._results.values()), self._config.rootpath)
        interrupted = exitstatus not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
        run = replace(run, plant=plan.plant or "", interrupted=interrupted)
        try:
            self._last_line = f"Report: {write_report(plan.report_folder, run, plan.earlier)}"
        except GaudiModelsError as error:  # the verdicts stand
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
    if report.passed:
        return Result(report.nodeid, "test", "PASS", "")
    if report.skipped:
        reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else getattr(report, "wasxfail", "")
        return Result(report.nodeid, "test", "NOT_RUN", reason.removeprefix("Skipped: "))
    crash = getattr(getattr(report.longrepr, "reprcrash", None), "message", report.longreprtext)
    return Result(report.nodeid, "test", "REGRESSION", crash.partition("\n")[0], report.longreprtext[-_DETAILS_KEPT:])
