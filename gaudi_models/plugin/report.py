"""A run from its first moment to its last: its record, its report and its exit status."""

import contextlib
import shlex
import time
from collections.abc import Generator, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from gaudi_models.base.files import printable
from gaudi_models.devices.choosing import card_memories, require_expected
from gaudi_models.devices.launch import interrupted_by_sigterm
from gaudi_models.errors import GaudiModelsError, OptionError
from gaudi_models.plugin.first import runs_tests
from gaudi_models.plugin.junit import PytestJunit
from gaudi_models.plugin.plan import PLAN, read_plan, report_folder
from gaudi_models.plugin.resume import started_run
from gaudi_models.plugin.verdicts import reported_result
from gaudi_models.report.folder import PAGE, mark_unfinished
from gaudi_models.report.judged import closing_lines
from gaudi_models.report.run_file import read_run
from gaudi_models.report.writing import finish_report, opened_report, save_progress
from gaudi_models.suite.cases.workloads import FRESH
from gaudi_models.suite.results import RED, TROUBLED, Result, Run, Status
from gaudi_models.suite.store.folder import BaselineStore
from gaudi_models.suite.upkeep.updating import commit_baselines

_SECONDS_BETWEEN_SAVES = 30
_ENDED = (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.NO_TESTS_COLLECTED)
_WEIGHTS = {**dict.fromkeys(RED, 3), **dict.fromkeys(TROUBLED, 2), Status.PASS: 0}  # of one test's phases; else 1


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    """Under xdist, the controller alone decides and writes."""
    held = contextlib.ExitStack()
    config.add_cleanup(held.close)
    held.enter_context(interrupted_by_sigterm())
    try:
        if runs_tests(config.option) and not hasattr(config, "workerinput"):
            config.pluginmanager.register(_Report.start(config, held))
        else:
            config.stash[PLAN] = read_plan(config)
    except OptionError as error:
        raise pytest.UsageError(printable(str(error))) from error
    except GaudiModelsError as error:
        pytest.exit(printable(str(error)), returncode=2)


class _Report:
    def __init__(
        self, config: pytest.Config, folder: Path, junit: PytestJunit, run: Run, earlier: Run | None, notes: list[str]
    ) -> None:
        self._config, self._plan, self._folder, self._junit = config, config.stash[PLAN], folder, junit
        self._run, self._earlier, self._notes = run, earlier, notes
        self._results: dict[str, Result] = {}
        self._began, self._saved, self._stopped = time.time(), 0.0, False

    @classmethod
    def start(cls, config: pytest.Config, held: contextlib.ExitStack) -> "_Report":
        junit = PytestJunit(config)
        try:  # it may be the run that the next step replaces
            earlier = read_run(Path(config.option.earlier)) if config.option.earlier else None
        finally:
            junit.mark_unfinished()
            folder = held.enter_context(opened_report(report_folder(config)))
        try:
            config.stash[PLAN] = read_plan(config)
            run, notes = started_run(config, folder)
        except GaudiModelsError as error:
            junit.mark_unfinished(str(error))
            with contextlib.suppress(GaudiModelsError):
                mark_unfinished(folder, str(error))
            raise
        config.stash[PLAN] = replace(config.stash[PLAN], settled=tuple(result.test for result in run.results))
        save_progress(folder, run)
        return cls(config, folder, junit, run, earlier, notes)

    def pytest_report_header(self) -> list[str]:
        plan = self._plan
        what = f"{len(plan.listed)} models of {plan.models_file}" if plan.listed else f"engine {self._run.engine}"
        return [f"gaudi-models: {what}, device {plan.device}, gates {', '.join(plan.gates)}", *self._notes]

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._results[report.nodeid] = reported_result(report)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            result, so_far = reported_result(report), self._results.get(report.nodeid)
            if so_far is None or _WEIGHTS.get(result.status, 1) > _WEIGHTS.get(so_far.status, 1):
                self._results[report.nodeid] = result

    def pytest_runtest_logfinish(self) -> None:
        if time.time() > self._saved + _SECONDS_BETWEEN_SAVES:
            self._saved = time.time()
            save_progress(self._folder, self._so_far())

    def pytest_keyboard_interrupt(self) -> None:
        """`pytest.exit` comes here too, and may name any status."""
        self._stopped = True

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> Generator[None, None, None]:
        """Inside the terminal's hook, whose summary follows, and around that of pytest's JUnit file."""
        unreached = max(0, session.testscollected - len(self._results))
        interrupted = bool(unreached or self._stopped or exitstatus not in _ENDED)
        run = replace(self._so_far(), interrupted=interrupted, unreached=unreached)
        troubles = []
        try:
            with self._junit.held_back(self._plan.scratch):
                yield
        except OSError as error:
            troubles.append(f"pytest could not end the run: {error}")
        if exitstatus == pytest.ExitCode.TESTS_FAILED and not run.exit_status:
            troubles.append("pytest counts a failure that no result holds.")
        if not interrupted:
            troubles += self._last_steps(run)
        run = replace(run, troubles=troubles + self._junit.troubles)
        self._notes += [
            f"before the interruption, {r.status.value}: {r.name}" for r in self._run.results if r.status in RED
        ]
        kept, self._run = self._run.results, finish_report(self._folder, run, self._earlier)
        try:
            self._junit.write(self._run, kept)
        except GaudiModelsError as error:
            self._run = finish_report(self._folder, replace(run, troubles=[*run.troubles, str(error)]), self._earlier)
        session.exitstatus = self._run.exit_status

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> Generator[None, None, None]:
        yield
        terminalreporter.section("gaudi-models")
        page = [] if self._run.troubles else [f"Report: {self._folder / PAGE}"]
        for line in (*self._figures(), *self._seed(), *self._notes, *page, *closing_lines(self._run)):
            terminalreporter.line(printable(line))

    def _so_far(self) -> Run:
        results = [*self._run.results, *self._results.values()]
        return replace(self._run, results=results, seconds=round(time.time() - self._began, 1))

    def _last_steps(self, run: Run) -> list[str]:
        """Counts the cards again, then keeps the new baselines. Returns what went wrong."""
        try:
            if self._plan.cards:
                card_memories.cache_clear()
                require_expected(self._plan.device, self._plan.cards)
            if self._config.option.update_baselines:
                passed = {each.checkpoint for each in run.results if each.status is Status.PASS} - {""}
                passed -= {each.checkpoint for each in run.results if each.status in (*RED, *TROUBLED)}
                fresh, stored = BaselineStore(self._plan.scratch), BaselineStore(self._plan.baselines)
                self._notes += commit_baselines(fresh, stored, passed)
        except GaudiModelsError as error:
            return [str(error)]
        return []

    def _seed(self) -> Iterator[str]:
        if any(result.axes.get("workload") == FRESH for result in self._results.values()):
            seed, given = self._plan.selection.platform.seed, self._config.invocation_params.args
            words = [*given, *([f"--seed={seed}"] if self._config.option.seed is None else [])]
            yield f"The seed of the {FRESH} cases is {seed}. Repeat the run: pytest {shlex.join(map(str, words))}"

    def _figures(self) -> Iterator[str]:
        """Scores and timings are worth reading when they pass, too."""
        for result in self._results.values():
            if result.status is Status.PASS and result.gate in ("lm-eval", "throughput", "cost"):
                yield f"{result.name}: {result.summary}"
                yield from (f"  {line}" for line in result.details.splitlines())
