import re
from dataclasses import replace
from xml.etree import ElementTree

import pytest

from gaudi_models.report.changes import changes_since
from gaudi_models.report.groups import group_failures
from gaudi_models.report.history import earlier_run
from gaudi_models.report.run_file import read_run, write_run
from gaudi_models.report.writing import write_report
from gaudi_models.suite.results import Status
from tests.triage.runs import CASES, TIMED, passed, result, run_of, scored, timed, wrong


@pytest.mark.parametrize(
    ("fails", "how", "labels"),
    [
        (lambda case: case.attention == "flash_causal", {"padded": True}, ["flash_causal with padding, all models"]),
        (lambda case: case.dtype == "bfloat16" and "qwen2" in case.id, {}, ["bf16, qwen2-tiny, qwen2_moe-tiny"]),
        (lambda case: case.bucketing != "none", {"step": 3}, ["buckets after the first token, all models"]),
        (lambda case: case.world_size > 1 and "moe" in case.id, {}, ["tp2, qwen2_moe-tiny"]),
        (
            lambda case: case.attention != "eager" and case.reuse_cache,
            {},
            ["reuse and flash or flash_causal, all models"],
        ),
        (lambda case: "gemma" in case.id, {}, ["any flags, gemma-tiny"]),
        (
            lambda case: "-eager-reuse" in case.id or re.search("flash_causal.*tp2-fp32", case.id),
            {},
            ["eager and reuse, all models", "flash_causal and tp2 and fp32, all models"],
        ),
        (
            lambda case: "gemma" in case.id or case.attention == "flash_causal",
            {},
            ["flash_causal, all models", "any flags, gemma-tiny"],
        ),
    ],
)
def test_failures_are_grouped_by_what_they_share(fails, how, labels):
    results = [wrong(case, **how) if fails(case) else passed(case) for case in CASES]
    groups = group_failures([each for each in results if each.status is Status.REGRESSION], results)
    assert [group.label for group in groups] == labels
    assert sum(len(group.failures) for group in groups) == sum(map(bool, map(fails, CASES)))


def test_results_are_sorted_against_the_earlier_run():
    a, b, c, d, e, f, g, h = CASES[:8]
    earlier = run_of([passed(a), wrong(b), wrong(c), passed(d), passed(e), passed(f), passed(g)], deepspeed="1")
    now = [
        wrong(a),
        wrong(b),
        passed(c),
        result(d, Status.ERROR),
        result(e, Status.NOT_RUN),
        passed(g),
        result(h, Status.KNOWN),
    ]
    changes = changes_since(run_of(now, 2, torch="2.1"), earlier)
    expected = {"new": [a], "known": [b, h], "fixed": [c], "infrastructure": [d], "not run": [e, f], "passed": [g]}
    assert {name: [each.id for each in found] for name, found in changes.by_name.items()} == {
        name: [case.id for case in cases] for name, cases in expected.items()
    }
    assert changes.versions == ["deepspeed: 1 → absent", "torch: 2.0 → 2.1"]


def test_the_earlier_run_is_the_last_one_like_this(tmp_path):
    nightly = run_of([passed(case) for case in CASES[:9]])
    unlike = [
        run_of(nightly.results[:1], 2),
        run_of(nightly.results, 3, "cuda"),
        replace(run_of(nightly.results, 4), plant="a:b"),
    ]
    for run in (nightly, *unlike):
        write_report(tmp_path, run)
    (tmp_path / "history" / "20260105-damaged.json").write_text("{")
    assert earlier_run(tmp_path, run_of(nightly.results, 6)) == nightly


def test_each_file_holds_what_a_model_wrote_as_text(tmp_path):
    run = run_of(
        [wrong(CASES[0]), result(CASES[1], Status.ERROR), result(CASES[2], Status.KNOWN), timed(0.01), scored(120)]
    )
    write_report(tmp_path, run)
    assert read_run(tmp_path) == run
    suite = ElementTree.parse(tmp_path / "junit.xml").find("testsuite")
    assert [suite.get(name) for name in ("tests", "failures", "errors", "skipped")] == ["5", "1", "1", "1"]
    assert f"gaudi-models triage {CASES[0].id}" in suite.find("testcase/failure").text
    summary = (tmp_path / "summary.md").read_text()
    assert r"\<script\>" in summary
    assert not re.search(r"(?<!\\)[<\[\x1b]", summary)
    assert "| 60.0 (53.1 to 66.5) | 65.0 |" in summary


def test_a_saved_run_is_reported_against_any_other(tmp_path, command):
    write_run(tmp_path / "before.json", run_of([wrong(CASES[0])]))
    write_run(tmp_path / "after.json", run_of([passed(CASES[0])], 2))
    assert command("report", tmp_path / "after.json", "--earlier", tmp_path / "before.json")[0] == 0
    assert f"### Fixed\n\n- {CASES[0].id}" in (tmp_path / "summary.md").read_text()


def test_a_gpu_and_a_gaudi_side_by_side(tmp_path, command):
    def on_gaudi(case):
        return replace(case, hpu_mode="lazy")

    one, other = CASES[1], CASES[3]
    write_run(a := tmp_path / "a.json", run_of([passed(one), passed(other), timed(0.01), scored(130)], device="cuda"))
    theirs = [
        passed(on_gaudi(one)),
        wrong(on_gaudi(other)),
        timed(0.005, case=on_gaudi(TIMED)),
        scored(120, on_gaudi(TIMED)),
    ]
    write_run(b := tmp_path / "b.json", run_of([*theirs, passed(CASES[9])], device="hpu"))
    status, output = command("compare", a, b)
    assert status == 1
    assert "| llama-tiny, bf16 | KL | 2 of 2 | 1 of 2 | 0.001 (40%) | 0.2 (5000%) |" in output
    assert "| decode, tokens/s | 300.0 (294.1 to 306.1) | 600.0 (588.2 to 612.2) | 2.00 |" in output
    assert "| piqa acc | 65.0 (58.2 to 71.3) | 60.0 (53.1 to 66.5) | 65.0 |" in output
    assert "0 cases of A, 1 of B" in output
    assert command("compare", b, a)[0] == 0
    write_run(b, run_of([passed(CASES[9])]))
    assert command("compare", a, b)[0] == 2
