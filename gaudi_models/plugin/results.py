"""The end of a run: its exit status, what it left out, and new baselines."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import pytest

from gaudi_models.errors import GaudiModelsError
from gaudi_models.plugin.plan import PLAN
from gaudi_models.suite.outcome import Status, exit_status
from gaudi_models.suite.store import BaselineStore
from gaudi_models.suite.update import commit_baselines
from gaudi_models.triage.report.run import RED


def pytest_configure(config: pytest.Config) -> None:
    if not hasattr(config, "workerinput"):  # under xdist, the controller alone decides and writes
        config.pluginmanager.register(_Results(config))


def worker_died(report: pytest.TestReport) -> bool:
    """pytest-xdist then reports a failure in no phase."""
    return report.when not in ("setup", "call", "teardown")


def _status(report: pytest.TestReport) -> Status:
    if worker_died(report):
        return Status.ERROR
    named = Status[str(dict(report.user_properties).get("status", "PASS"))]
    if report.skipped:
        return Status.KNOWN if named is Status.KNOWN else Status.NOT_RUN
    if report.passed:
        return Status.PASS
    return Status.REGRESSION if named is Status.PASS else named


class _Results:
    def __init__(self, config: pytest.Config) -> None:
        self._config, self._plan = config, config.stash[PLAN]
        self._reports: list[pytest.TestReport] = []
        self._closing_lines = list(filter(None, [self._plan.resuming_note]))

    def pytest_report_header(self) -> str:
        plan, engine = self._plan, self._plan.selection.target.engine.name
        return f"gaudi-models: engine {engine}, device {plan.device}, gates {', '.join(plan.gates)}"

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self._reports.append(report)

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        resumed = self._plan.resumed
        if resumed and exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED:
            exitstatus = pytest.ExitCode.OK
        if exitstatus not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED) or not (self._reports or resumed):
            return
        statuses = {*map(_status, self._reports), *(result.status for result in resumed)}
        self._closing_lines += [
            f"before the interruption, {each.status.value}: {each.name}" for each in resumed if each.status in RED
        ]
        session.exitstatus = exit_status(statuses) or exitstatus
        if statuses == {Status.NOT_RUN}:
            self._closing_lines.append("Nothing ran, so nothing was checked: that is a failure.")
        if self._config.option.update_baselines:
            try:
                self._closing_lines += self._update_baselines()
            except GaudiModelsError as error:
                self._closing_lines.append(str(error))
                session.exitstatus = session.exitstatus or 2

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if lines := [*self._figures(), *self._left_out(), *self._closing_lines]:
            terminalreporter.section("gaudi-models")
            for line in lines:
                terminalreporter.line(line)

    def _update_baselines(self) -> Iterator[str]:
        subjects = [(dict(report.user_properties).get("subject"), report) for report in self._reports]
        passed = {str(name) for name, report in subjects if report.passed}
        passed -= {str(name) for name, report in subjects if report.failed}
        return commit_baselines(BaselineStore(self._plan.scratch), BaselineStore(self._plan.baselines), passed)

    def _figures(self) -> Iterator[str]:
        """Scores and timings are worth reading when they pass, too."""
        for report in self._reports:
            properties = dict(report.user_properties)
            if report.passed and properties.get("gate") in ("lm-eval", "throughput", "cost"):
                yield f"{report.head_line}: {properties['summary']}"
                yield from (f"  {line}" for line in str(properties["details"]).splitlines())

    def _left_out(self) -> Iterator[str]:
        skips = (report.longrepr for report in self._reports if report.skipped)
        reasons = Counter(skip[2].removeprefix("Skipped: ") for skip in skips if isinstance(skip, tuple))
        return (f"{count} skipped, {reason}" for reason, count in reasons.items())
