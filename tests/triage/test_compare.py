"""Only runs that finished and judged something can be compared, merged, or stand as the earlier run."""

from dataclasses import replace

import pytest

from gaudi_models.report.folder import mark_unfinished
from gaudi_models.report.history import earlier_run
from gaudi_models.report.run_file import write_run
from gaudi_models.report.writing import write_report
from gaudi_models.suite.results import Result, Status
from tests.triage.runs import CASES, passed, result, run_of, wrong

ONE, TWO, NEW = CASES[:3]
CONTRACT = Result("test_op", "contract", "PASS", "")
GOOD = run_of([CONTRACT, passed(ONE), passed(TWO)])


def with_second(*results, **changes):
    return replace(GOOD, results=[CONTRACT, passed(ONE), *results], **changes)


@pytest.mark.parametrize(
    ("b", "expected"),
    [
        (GOOD, 0),
        (with_second(passed(TWO), passed(NEW)), 0),
        (replace(GOOD, interrupted=True), 2),
        (replace(GOOD, troubles=["a card was lost"]), 2),
        (run_of([]), 2),
        (with_second(), 2),
        *((with_second(result(TWO, Status[name])), 2) for name in ("ERROR", "INCONCLUSIVE", "NOT_RUN", "UNAVAILABLE")),
        (with_second(result(TWO, Status.NOT_RUN), device="cuda"), 2),
        (with_second(passed(TWO), wrong(NEW)), 2),
        (with_second(wrong(TWO), interrupted=True), 1),
        (run_of([replace(CONTRACT, status_name="REGRESSION"), passed(ONE), passed(TWO)]), 1),
    ],
)
def test_compare(tmp_path, command, b, expected):
    write_run(tmp_path / "a.json", GOOD)
    write_run(tmp_path / "b.json", b)
    status, output = command("compare", tmp_path / "a.json", tmp_path / "b.json")
    assert status == expected, output
    assert ("B is no worse" in output) == (expected == 0)


@pytest.mark.parametrize(("first", "expected"), [(passed(ONE), 2), (wrong(ONE), 1)])
@pytest.mark.parametrize("second", ["never started", "unreadable", "empty", "interrupted", "other code"])
def test_a_merge_with_a_bad_shard_is_trouble_and_hides_no_regression(tmp_path, command, first, second, expected):
    shard = replace(run_of([passed(TWO)]), shard="2/2")
    changes = {"empty": {"results": []}, "interrupted": {"interrupted": True}, "other code": {"inputs": {"code": "1"}}}
    write_run(tmp_path / "1/run.json", replace(run_of([first]), shard="1/2"))
    write_run(tmp_path / "2/run.json", replace(shard, **changes.get(second, {})))
    if second == "never started":
        mark_unfinished(tmp_path / "2")
    if second == "unreadable":
        (tmp_path / "2/run.json").write_text("{")
    assert command("report", "--merge", tmp_path / "2", tmp_path / "1", "--report-dir", tmp_path)[0] == expected


def test_a_fragment_is_not_the_earlier_run(tmp_path):
    broken = run_of([result(case, Status.ERROR) for case in (ONE, TWO)], 2)
    for run in (GOOD, broken, replace(run_of(GOOD.results, 3), interrupted=True)):
        write_report(tmp_path, run)
    assert earlier_run(tmp_path, run_of(GOOD.results, 4)) == GOOD


def test_an_old_green_run_is_not_shown_over_a_newer_one(tmp_path, command):
    write_run(tmp_path / "old.json", GOOD)
    write_report(tmp_path, run_of([wrong(ONE)], 2))
    assert command("report", tmp_path / "old.json")[0] == 2
    assert ": failed" in (tmp_path / "summary.md").read_text()
