"""Running a part of the selection: one runner's shard, what an interrupted run left undone, or what fits a budget."""

import time
from collections.abc import Generator

import pytest

from gaudi_models.devices.choosing import SmallHostError, require_devices
from gaudi_models.plugin.cases import case_of, gate_of
from gaudi_models.plugin.cutting import cut_short_at
from gaudi_models.plugin.plan import PLAN, RunPlan
from gaudi_models.report.planned import plan_lines
from gaudi_models.suite.cases.schedule import Task, by_priority, estimated
from gaudi_models.suite.results import OVER_BUDGET

_TASKS = pytest.StashKey[dict[str, Task]]()
_OVERRUN = 0.03  # of the budget, for a case that takes longer than was expected
_TESTS_AT_A_TIME = 16  # that xdist hands to a worker. It would give each a long stretch, far down the order.


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    if config.option.plan:
        config.option.dist, config.option.xmlpath = "no", None  # A JUnit file with no tests would read as green.
    if config.option.budget:
        config.option.maxschedchunk = _TESTS_AT_A_TIME


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> Generator[None, None, None]:
    """After -k and the ordering. Neighbours cost about the same, so dealing them out makes even shards."""
    yield
    plan = config.stash[PLAN]
    (number, count), settled = plan.shard, set(plan.settled)
    mine = dict.fromkeys(item for item in items[number - 1 :: count] if item.nodeid not in settled)
    config.hook.pytest_deselected(items=[item for item in items if item not in mine])
    items[:] = mine
    if schedule := plan.schedule:
        tasks = estimated([_task(item, plan) for item in items], schedule.host)
        tasks = by_priority(tasks, schedule.host, schedule.budget) if schedule.budget else tasks
        config.stash[_TASKS] = {task.name: task for task in tasks}
        place = {task.name: index for index, task in enumerate(tasks)}
        items.sort(key=lambda item: place[item.nodeid])


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop(session: pytest.Session) -> bool | None:
    config, schedule = session.config, session.config.stash[PLAN].schedule
    if not (config.option.plan and schedule) or session.testsfailed:
        return None
    for line in plan_lines(
        list(config.stash[_TASKS].values()), schedule.host, schedule.budget, config.option.verbose > 0
    ):
        config.get_terminal_writer().line(line)
    return True


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    if (schedule := item.config.stash[PLAN].schedule) and schedule.budget:
        tasks = item.config.stash[_TASKS]
        # The first is tried whatever it is expected to take, since a run that judges nothing cannot pass.
        task, first = (
            tasks[item.nodeid],
            next((each for each in tasks.values() if each.case and not each.obstacle), None),
        )
        if task.case and not task.obstacle and task is not first and time.time() + task.seconds > schedule.deadline:
            pytest.skip(OVER_BUDGET)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    if not ((schedule := item.config.stash[PLAN].schedule) and schedule.budget and case_of(item)):
        return (yield)
    with cut_short_at(schedule.deadline + _OVERRUN * schedule.budget):
        return (yield)


def _task(item: pytest.Item, plan: RunPlan) -> Task:
    assert plan.schedule
    case, obstacle = (case_of(item) or ("", None))[1], ""
    if case:
        platform = plan.platform_of(case.spec)
        try:
            require_devices(case.device(platform.device), case.world_size, platform.mode_here(case.hpu_mode))
        except SmallHostError as error:
            obstacle = str(error)
    past = plan.schedule.past.get(f"{gate_of(item)} {case.id if case else item.nodeid}")
    return Task(item.nodeid, gate_of(item), case, past, obstacle)
