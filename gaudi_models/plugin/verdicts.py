"""From a case's outcome to the end of its test: known failures, the fault's place, and the commands to go on with."""

from collections import Counter
from collections.abc import Callable, Generator
from dataclasses import replace

import pytest

from gaudi_models.plugin.cases import case_of
from gaudi_models.plugin.plan import PLAN, RunPlan
from gaudi_models.records import to_plain
from gaudi_models.suite.case import Case
from gaudi_models.suite.outcome import Outcome, Status
from gaudi_models.suite.selection import EvalCase
from gaudi_models.triage.locate.location import Location
from gaudi_models.triage.report.run import Result

RESULT_ATTRIBUTE = "gaudi_models_result"  # of a test's report, which xdist carries to the controller
_RESULT = pytest.StashKey[Result]()
_LOCATED = pytest.StashKey[Counter[str]]()


@pytest.fixture
def expect_pass(request: pytest.FixtureRequest) -> Callable[[Outcome], None]:
    """Ends the test as the outcome says."""
    plan, found = request.config.stash[PLAN], case_of(request.node)

    def conclude(outcome: Outcome) -> None:
        __tracebackhide__ = True
        gate = "contract" if "card" in request.fixturenames else "test"
        result = _judged(request, *found, outcome) if found else Result.of(request.node.nodeid, gate, outcome)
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


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if report.when == "call" and _RESULT in item.stash:
        setattr(report, RESULT_ATTRIBUTE, to_plain(item.stash[_RESULT]))
    return report


def _judged(request: pytest.FixtureRequest, gate: str, each: Case | EvalCase, outcome: Outcome) -> Result:
    plan, case = request.config.stash[PLAN], each.case if isinstance(each, EvalCase) else each
    target = plan.selection.target
    covering = [
        known for known in plan.known if known.covers(each.id, gate, target.engine.name, case.device(target.device))
    ]
    verdicts = [known.applied_to(outcome) for known in covering]
    outcome = next((verdict for verdict in verdicts if verdict is not outcome), outcome)
    result = Result.of(each.id, gate, outcome, case)
    if outcome.status in (Status.PASS, Status.NOT_RUN):
        return result
    shared = _shared_words(request.config, gate)
    rerun = f"pytest --gate {gate} {target.selector(case, shared)}"
    triage = target.triage_command(case, each.id, shared + ["--gate", gate] * (gate == "throughput"))
    return replace(result, rerun=rerun, triage=triage, location=_locate(request, plan, each, outcome))


def _shared_words(config: pytest.Config, gate: str) -> list[str]:
    """The options that pytest and triage both take."""
    option = config.option
    given = {
        "--baselines": option.baselines,
        "--plant": option.plant,
        "--eval-data": gate in ("lm-eval", "segmentation") and option.eval_data,
    }
    return [word for flag, value in given.items() if value for word in (flag, value)]


def _locate(request: pytest.FixtureRequest, plan: RunPlan, each: Case | EvalCase, outcome: Outcome) -> Location | None:
    """For the first few wrong cases of each checkpoint, since it takes a run of the reference."""
    from gaudi_models.triage.bench import Bench
    from gaudi_models.triage.locate.locator import in_the_layers, locate

    case, rows = (each.case, each.rows) if isinstance(each, EvalCase) else (each, 0)
    done = request.config.stash.setdefault(_LOCATED, Counter())
    if case.gate != "outputs":
        return None
    if outcome.status is not Status.REGRESSION or not in_the_layers(outcome) or done[case.subject.name] >= plan.locate:
        return None
    done[case.subject.name] += 1
    bench = Bench(request.getfixturevalue("suite"), case.subject)
    return locate(bench, bench.scenario_of(case, rows), outcome)
