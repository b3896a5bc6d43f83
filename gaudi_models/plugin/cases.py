"""Turning the selection into tests, and the fixtures that run them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import pytest

from gaudi_models.base.options import RunOptions
from gaudi_models.devices.choosing import require_expected
from gaudi_models.plugin.plan import PLAN, RunPlan, report_folder
from gaudi_models.suite.cases.case import Case
from gaudi_models.suite.cases.listed import ListedModel
from gaudi_models.suite.cases.selection import recorded_rows

if TYPE_CHECKING:
    from gaudi_models.suite.session import Suite

UNOPENED = "unopened_model"
CASE_FIXTURES = {
    "output_case": "outputs",
    "eval_case": "lm-eval",
    "throughput_case": "throughput",
    "cost_case": "cost",
    "training_case": "training",
    "segmentation_case": "segmentation",
    "segmentation_throughput_case": "throughput",
}


def _cases(plan: RunPlan, fixture: str) -> Sequence[Case]:
    gate, selection = CASE_FIXTURES[fixture], plan.selection
    if gate not in plan.gates:
        return []
    kind = "segmentation" if fixture.startswith("segmentation") else "training" if gate == "training" else "outputs"
    if plan.named_cases:
        named = [case for case in plan.named_cases if case.gate == kind]
        return (
            [replace(case, eval_rows=recorded_rows(case.spec, selection.platform.eval_drop)) for case in named]
            if gate == "lm-eval"
            else named
        )
    if plan.listed:
        opened = [model for model in plan.listed if not model.trouble and kind != "segmentation"]
        return [case for model in opened for case in model.cases.get(gate, ())]
    if kind == "segmentation":
        return selection.segmentation_throughput_cases() if gate == "throughput" else selection.segmentation_cases()
    return selection.cases(gate)


def _parameters(item: pytest.Item) -> dict[str, object]:
    return getattr(getattr(item, "callspec", None), "params", {})


def case_of(item: pytest.Item) -> tuple[str, Case] | None:
    """Returns the test's gate and case, or None for an ordinary test."""
    for fixture, gate in CASE_FIXTURES.items():
        if isinstance(case := _parameters(item).get(fixture), Case):
            return gate, case
    return None


def gate_of(item: pytest.Item) -> str:
    """Returns "test" for an ordinary test."""
    return (case_of(item) or ["contract" if "card" in getattr(item, "fixturenames", ()) else "test"])[0]


def unopened_of(item: pytest.Item) -> ListedModel | None:
    """Returns the listed model that the test stands for, if that could not be opened."""
    model = _parameters(item).get(UNOPENED)
    return model if isinstance(model, ListedModel) else None


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    plan = metafunc.config.stash[PLAN]
    if UNOPENED in metafunc.fixturenames:
        models = [] if plan.named_cases else [model for model in plan.listed if model.trouble]
        metafunc.parametrize(UNOPENED, models, ids=[model.asked.label for model in models])
    for fixture in CASE_FIXTURES.keys() & metafunc.fixturenames:
        cases = _cases(plan, fixture)
        metafunc.parametrize(fixture, cases, ids=[case.id for case in cases])


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    plan = config.stash[PLAN]

    def wanted(item: pytest.Item) -> bool:
        if "card" in getattr(item, "fixturenames", ()):
            return "contract" in plan.gates and isinstance(_parameters(item).get("card"), RunOptions)
        if CASE_FIXTURES.keys() & getattr(item, "fixturenames", ()):
            return case_of(item) is not None  # pytest makes a placeholder for a gate with no cases
        if unopened_of(item):
            return True
        return plan.other_tests and plan.selection.nightly == bool(item.get_closest_marker("nightly"))

    config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
    items[:] = filter(wanted, items)


@pytest.fixture(scope="session")
def suite(request: pytest.FixtureRequest) -> Iterator["Suite"]:
    from gaudi_models.plugin.suites import Suites
    from gaudi_models.suite.session import Suite, SuiteSettings

    plan, option = request.config.stash[PLAN], request.config.option
    require_expected(plan.device, plan.cards)  # each of xdist's workers counts the cards anew
    running = (partial(Suites, platform_of=plan.platform_of) if plan.listed else Suite)(
        SuiteSettings(
            platform=plan.selection.platform,
            scratch=plan.scratch,
            baselines=plan.baselines,
            with_shipped=not option.baselines,
            eval_data=option.eval_data,
            update_references=option.update_baselines and not set(plan.gates) <= {"throughput", "cost"},
            update_thresholds=option.update_baselines,
            deadline=option.case_timeout,
            fault=plan.fault,
            reports=report_folder(request.config),
        )
    )
    yield running
    running.close()
