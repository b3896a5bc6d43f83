"""--plan and --budget."""

import signal
import time
from dataclasses import replace

import pytest

from gaudi_models.plugin.cutting import cut_short_at, let_it_finish
from gaudi_models.report.run_file import read_run, write_run
from gaudi_models.suite.cases.case import Case
from gaudi_models.suite.cases.platform import Platform
from gaudi_models.suite.cases.schedule import Host, Past, Task, by_priority, estimated, nights_for_all, running_times
from gaudi_models.suite.cases.selection import Selection
from gaudi_models.suite.results import CUT_SHORT
from gaudi_models.suite.samples.specs import TINY
from tests.suite.projects import CASES, Project

HOST = Host(workers=8, cards=8)


@pytest.fixture(scope="module")
def tasks():
    cases = Selection(nightly=True, platform=Platform("hpu")).output_cases()
    return estimated([Task(case.id, "outputs", case) for case in cases], HOST)


def a_night(tasks, budget):
    ran = []
    for task in by_priority(tasks, HOST, budget):
        if (seconds := HOST.seconds_of(task.seconds, task.ranks)) <= budget:
            ran.append(task)
            budget -= seconds
    return ran


def test_a_failure_comes_first_and_a_short_night_still_meets_every_family_and_feature(tasks):
    failed = replace(max(tasks, key=lambda task: task.seconds), past=Past("1", 20, True), seconds=20)
    ran = a_night([failed if task.name == failed.name else task for task in tasks], 60)
    assert ran[0] == failed
    assert len(ran) < len(tasks) / 3
    assert {task.case.spec for task in ran} >= set(TINY.values())
    words = {word for task in ran for word in task.case.words.values()}
    assert words >= {"tp2", "tp4", "fp8", "flash_fp8", "graphs", "lazy_mode", "eager_mode", "beams", "chat", "lora"}


def test_the_nights_take_turns_until_every_case_has_run(tasks):
    budget = nights_for_all(tasks, HOST, 1) / 7
    for night in range(7):
        ran = {task.name for task in a_night(tasks, budget)}
        tasks = [
            replace(each, past=Past(str(night), each.seconds, False)) if each.name in ran else each for each in tasks
        ]
        assert night or len(ran) < len(tasks) / 2
    assert all(task.past for task in tasks)


def test_measured_times_scale_the_guesses_and_cards_work_side_by_side():
    one, other = (Task(family, "outputs", Case(TINY[family])) for family in ("llama", "gemma"))
    assert [task.seconds for task in estimated([replace(one, past=Past("1", 40, False)), other], HOST)] == [40, 40]
    wide = replace(one, case=replace(one.case, world_size=8), seconds=40)
    assert [list(running_times([task] * 2, HOST))[1] for task in (replace(one, seconds=40), wide)] == [5, 40]


def test_a_plan_runs_nothing_and_a_budget_ends_in_time_with_the_last_failure_and_lists_the_rest(tmp_path):
    project, chosen = (
        Project(tmp_path, CASES),
        ("--gate=outputs", "-k", "gemma-tiny-eager-reuse and tp1 and not emulated"),
    )
    assert project.run(*chosen, script={})[0] == 0
    run, before = read_run(project.reports), (project.folder / "own.xml").read_text()
    slow = [replace(each, seconds=10_000) for each in run.results]
    failed, quick = replace(slow[-1], status_name="REGRESSION", seconds=1), replace(slow[1], seconds=1)
    [kept] = (project.reports / "history").iterdir()
    write_run(kept, replace(run, results=[slow[0], quick, *slow[2:-1], failed]))

    status, output = project.run(*chosen, "--plan", "--budget=1h", "-n2")
    assert (status, "2 tests would take" in output, f"leaves out {len(slow) - 2} cases" in output) == (0, True, True), (
        output
    )
    assert (read_run(project.reports), (project.folder / "own.xml").read_text()) == (run, before)

    status, output = project.run(*chosen, "--budget=1h", "-n1")
    assert (status, f"{len(slow) - 2} skipped, not run: left out to end within --budget" in output) == (0, True), output
    assert [each.id for each in read_run(project.reports).results if each.judged] == [failed.id, quick.id]


def test_a_case_that_overruns_is_cut_short_unless_it_has_its_verdict():
    with pytest.raises(pytest.skip.Exception, match=CUT_SHORT), cut_short_at(time.time()):
        time.sleep(60)
    with cut_short_at(time.time() + 60):
        let_it_finish()
        assert signal.getitimer(signal.ITIMER_REAL) == (0, 0)
