"""From a case's outcome to the end of its test: known failures, the fault's place, and the commands to go on with."""

from collections import Counter
from collections.abc import Callable, Generator
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING

import pytest

from gaudi_models.base.records import from_plain, to_plain
from gaudi_models.errors import GaudiModelsError, without_secrets
from gaudi_models.plugin.cases import case_of, gate_of, unopened_of
from gaudi_models.plugin.cutting import let_it_finish
from gaudi_models.plugin.plan import PLAN, RunPlan
from gaudi_models.report.results import case_result, repeated_words, unopened_result
from gaudi_models.suite.cases.case import Case
from gaudi_models.suite.cases.scenario import Scenario
from gaudi_models.suite.evidence import Location
from gaudi_models.suite.results import Outcome, Result, Status
from gaudi_models.suite.samples.specs import ModelSpec

if TYPE_CHECKING:
    from gaudi_models.suite.session import Suite

_DETAILS_KEPT = 8000  # characters
_RESULT_ATTRIBUTE = "gaudi_models_result"  # of a test's report, which xdist carries to the controller
_RESULT = pytest.StashKey[Result]()
_LOCATED = pytest.StashKey[Counter[str]]()


@pytest.fixture
def expect_pass(request: pytest.FixtureRequest) -> Callable[[Outcome], None]:
    """Ends the test as the outcome says."""
    plan, found = request.config.stash[PLAN], case_of(request.node)

    def conclude(outcome: Outcome) -> None:
        __tracebackhide__ = True
        if plan.schedule:
            let_it_finish()
        gate = gate_of(request.node)
        result = _judged(request, *found, outcome) if found else Result.of(request.node.nodeid, gate, outcome)
        if model := unopened_of(request.node):
            result = unopened_result(model, outcome.summary)
        request.node.stash[_RESULT] = result
        status, first_line = result.status, f"{result.status.value}: {result.summary}"
        properties = {"status": status.name, "summary": result.summary}
        properties |= {"gate": result.gate, "subject": result.checkpoint} if found else {}
        properties |= {"details": result.details} if status is Status.PASS else {}
        request.node.user_properties += properties.items()
        if status is Status.NOT_RUN or (status is Status.UNAVAILABLE and plan.may_leave_out):
            pytest.skip(first_line)
        if status is Status.KNOWN:
            pytest.xfail(first_line)
        if status is not Status.PASS:
            more = (
                ("Where", result.location and result.location.summary),
                ("Run it again", result.rerun),
                ("Find the cause", result.triage),
            )
            lines = [first_line, result.details, *(f"{label}: {text}" for label, text in more if text)]
            pytest.fail("\n".join(filter(None, lines)), pytrace=False)

    return conclude


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if report.when == "call" or not report.passed:
        result = _result(item, call, report)
        summary, details = without_secrets(result.summary), without_secrets(result.details)
        result = replace(result, summary=summary, details=details, seconds=round(report.duration, 2), test=item.nodeid)
        setattr(report, _RESULT_ATTRIBUTE, to_plain(result))
    return report


def reported_result(report: pytest.TestReport | pytest.CollectReport) -> Result:
    """A report has none if its file could not be collected, or if xdist's worker died."""
    if plain := getattr(report, _RESULT_ATTRIBUTE, None):
        return from_plain(Result, plain)
    details = without_secrets(report.longreprtext)[-_DETAILS_KEPT:]
    return Result(
        report.nodeid, "test", "ERROR", "could not be collected" if report.when == "collect" else details, details
    )


def _result(item: pytest.Item, call: pytest.CallInfo[None], report: pytest.TestReport) -> Result:
    found = item.stash.get(_RESULT, None) if report.when == "call" else None
    if found and report.failed and found.status is Status.UNAVAILABLE:  # this run may leave nothing out
        return replace(found, status_name="ERROR")
    if found and (report.passed or found.status is not Status.PASS):
        return found
    if report.passed:
        outcome = Outcome(Status.PASS, "")
    elif report.skipped:
        reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else getattr(report, "wasxfail", "")
        outcome = Outcome(Status.NOT_RUN, reason.removeprefix("Skipped: "))
    else:
        crash = getattr(getattr(report.longrepr, "reprcrash", None), "message", report.longreprtext)
        could_not_start = report.when == "setup" and call.excinfo and call.excinfo.errisinstance(GaudiModelsError)
        status = Status.ERROR if could_not_start else Status.REGRESSION
        outcome = Outcome(status, crash.partition("\n")[0], without_secrets(report.longreprtext)[-_DETAILS_KEPT:])
    if named := case_of(item):
        gate, case = named
        return Result.of(case.id, gate, outcome, case)
    return Result.of(item.nodeid, gate_of(item), outcome)


def _judged(request: pytest.FixtureRequest, gate: str, case: Case, outcome: Outcome) -> Result:
    plan, option = request.config.stash[PLAN], request.config.option
    words = repeated_words(gate, option.baselines, option.eval_data, option.plant)
    result = case_result(case, gate, outcome, plan.platform_of(case.spec), plan.known, words)
    location = _locate(request, plan, case, replace(outcome, status=result.status))
    return replace(result, location=location, fingerprint=_fingerprint(case.spec) if result.judged else "")


@cache
def _fingerprint(spec: ModelSpec) -> str:
    """Empty if the files are gone, and then --resume keeps none of its verdicts."""
    try:
        return spec.files().fingerprint()
    except GaudiModelsError:
        return ""


def _locate(request: pytest.FixtureRequest, plan: RunPlan, case: Case, outcome: Outcome) -> Location | None:
    """For the first few wrong cases of each checkpoint, since it takes a run of the reference."""
    from gaudi_models.triage.locate.locator import in_the_layers, locate

    done = request.config.stash.setdefault(_LOCATED, Counter())
    if case.gate != "outputs":
        return None
    if outcome.status is not Status.REGRESSION or not in_the_layers(outcome) or done[case.spec.name] >= plan.locate:
        return None
    done[case.spec.name] += 1
    suite = request.getfixturevalue("suite")
    suite = suite.of(case.spec) if plan.listed else suite
    return locate(suite, *_first_wrong_prompts(suite, suite.scenario(case), outcome))


def _first_wrong_prompts(suite: "Suite", scenario: Scenario, outcome: Outcome) -> tuple[Scenario, Outcome]:
    """A user's file may hold thousands of prompts, and one wrong request shows the place."""
    from gaudi_models.suite.gates.outputs.gate import spelt_out

    if not (scenario.workload.prompts and (bad := outcome.evidence.bad_rows)):
        return scenario, outcome
    request = spelt_out(scenario, suite.references, suite.workers).requests[bad[0].request]
    rows = [replace(row, request=0) for row in bad if row.request == bad[0].request]
    return scenario.with_workload(requests=(request,)), replace(
        outcome, evidence=replace(outcome.evidence, bad_rows=rows)
    )
