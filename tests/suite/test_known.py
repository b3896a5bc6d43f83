"""A declaration excuses the failure that was seen, and no other."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from gaudi_models.base.distance import NOT_FINITE
from gaudi_models.cli.main import main
from gaudi_models.engines.protocol import NATIVE
from gaudi_models.report.run_file import write_run
from gaudi_models.suite.cases.case import Case
from gaudi_models.suite.evidence import CHOICE, COUNTS, CRASH, DRAWS, ENDING, NUMBERS, Accuracy, BadRow, Evidence
from gaudi_models.suite.gates.cost import CostPlan
from gaudi_models.suite.results import Outcome, Result, Status
from gaudi_models.suite.samples.specs import TINY
from gaudi_models.suite.store.folder import Thresholds
from gaudi_models.suite.store.known import KnownFailure, apply_known, read_known, write_known
from tests.helpers import ROOT, edit_json
from tests.triage.runs import run_of

CASE = Case(TINY["gemma"], "flash_causal")
RELEASED = ROOT / "tests/released/v1"
CACHE = {COUNTS: "request 1: cache allocations: 2, over the limit of 0"}


def failure(size=5.0, others=None, rows=2):
    """With a KL of `size` times a limit of 0.001."""
    findings = ({NUMBERS: "row 1: KL 0.005 is over the limit"} if size else {}) | (others or {})
    figures = {"accuracy": Accuracy("KL", size / 1000, size), "bad_rows": [BadRow(0, row, 0) for row in range(rows)]}
    evidence = Evidence("cpu", list(findings), sizes={NUMBERS: size} if size else {}, findings=findings, **figures)
    return Outcome(Status.REGRESSION, next(iter(findings.values())), evidence=evidence)


def crash(message):
    return Outcome(Status.REGRESSION, f"rank 0 raised OSError: {message}", evidence=Evidence("", [f"{CRASH} OSError"]))


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def declare(command):
    def add(*flags, seen=None):
        if seen:
            write_run(Path("reports/run.json"), run_of([Result.of(CASE.id, "outputs", seen, CASE)]))
        status, output = command("baselines", "known", "add", "gemma-*", "--reason", "why", *flags)
        assert status == 0, output
        return output

    return add


def judged(outcome, gate="outputs", reports=None, device="cpu"):
    return apply_known(read_known(Path("baselines")), outcome, CASE.id, gate, NATIVE, device, reports)


def assert_red(outcome, difference, **how):
    verdict = judged(outcome, **how)
    assert (verdict.status, difference in verdict.summary) == (Status.REGRESSION, True), verdict.summary


@pytest.mark.parametrize("flags", [(), ("--shows", "KL")])
def test_the_last_report_gives_the_kind_and_the_size(declare, flags):
    assert "wrong numbers at 5.0 times the limit" in declare(*flags, seen=failure(5))
    assert [judged(failure(size)).status for size in (1.1, 5, 9)] == [Status.KNOWN] * 3
    assert_red(failure(11), "at 11.0 times the limit, where wrong numbers at 5.0 times the limit was seen")
    assert_red(failure(NOT_FINITE), "NaN or Inf")
    assert_red(failure(5, CACHE), "needless work (request 1: cache allocations")
    assert_red(crash("no"), "a crash with OSError, which is not declared")
    assert judged(Outcome(Status.ERROR, "KL")).status is Status.ERROR
    assert judged(Outcome(Status.PASS, "")).status is Status.UNEXPECTED_PASS


def test_a_fault_that_spreads_to_sound_rows_is_red(declare):
    declare(seen=failure(500, rows=2))
    assert_red(failure(500, rows=3), "3 rows are wrong, where 2 were")


def test_a_crash_is_known_by_its_message(declare):
    declare(seen=crash("cannot open /a/b at 0x7f01"))
    assert judged(crash("cannot open /c at 0x7e22")).status is Status.KNOWN
    assert_red(crash("the device is lost"), "the device is lost")


def test_a_wrong_choice_is_not_what_its_measure_names(declare):
    declare("--shows", "KL")
    assert_red(failure(0, {CHOICE: "row 1: chose token 7, and the reference chose 9: KL 3 is over the limit"}), CHOICE)


def test_a_broken_sampler_does_not_hide_behind_wrong_numbers(declare):
    declare("--shows", "KL")
    assert_red(failure(5, {DRAWS: "request 1: 90 draws lean to likely tokens"}), DRAWS)


def test_nan_is_excused_only_by_name(declare):
    declare("--shows", "KL", seen=failure(NOT_FINITE))
    assert_red(failure(NOT_FINITE), "NaN or Inf")
    declare("--shows", "NaN")
    assert judged(failure(NOT_FINITE)).status is Status.KNOWN


def test_declarations_on_one_case_work_together(declare, command):
    both = failure(5, CACHE)
    assert "needless work, not by this declaration" in declare("--shows", "KL", seen=both)
    assert_red(both, "needless work")
    declare("--shows", "cache", seen=judged(both))
    assert [judged(each).status for each in (both, failure(), failure(0, CACHE))] == [Status.KNOWN] * 3
    assert_red(failure(5, CACHE | {ENDING: "ended after 3 tokens"}), "a wrong ending")
    assert_red(failure(5, {COUNTS: "request 1: collectives: 9, over the limit of 4"}), "collectives")
    assert command("baselines", "known", "remove", "gemma-*", "--shows", "KL")[0] == 0
    assert [each.shows for each in read_known(Path("baselines"))] == ["cache"]


def test_with_no_size_the_first_run_gives_it(declare):
    declare("--shows", "KL")
    stored, reports = Path("baselines/known_failures.json").read_bytes(), Path("reports")
    assert_red(failure(5000), "over 1 is garbage", reports=reports)
    assert [judged(failure(size), reports=reports).status for size in (5, 9)] == [Status.KNOWN] * 2
    assert_red(failure(11), "5.0 times the limit was seen", reports=reports)
    assert judged(failure(11), reports=reports, device="hpu").status is Status.KNOWN
    assert Path("baselines/known_failures.json").read_bytes() == stored
    (reports / "first_seen.json").write_text("{")
    assert judged(failure(), reports=reports).status is Status.ERROR


def test_a_report_of_another_device_gives_no_size(declare, command):
    declare("--device", "hpu", seen=failure())
    assert read_known(Path("baselines"))[0].seen == {}
    for run in ("reports", "misspelt"):
        assert command("baselines", "known", "add", "gemma-*", "--reason=why", "--device=hpu", "--run", run)[0] == 2


def test_a_released_report_gives_a_size(declare):
    declare("--run", RELEASED / "run.json")
    [[fault]] = read_known(Path("baselines"))[0].seen.values()
    assert (fault.symptom, fault.size) == (NUMBERS, 752.8)


@pytest.mark.parametrize(
    ("plant", "status"),
    [
        ("tests.faults:scale_six_percent_off", Status.KNOWN),
        ("tests.faults:causal_flag_forgets_padding", Status.KNOWN),
        ("tests.suite.known_faults:attention_is_nan", Status.REGRESSION),
        ("tests.suite.known_faults:attention_is_noise", Status.REGRESSION),
        ("tests.suite.known_faults:scale_off_and_cache_never_reused", Status.REGRESSION),
        ("tests.suite.known_faults:scale_off_and_stop_token_missed", Status.REGRESSION),
    ],
)
def test_a_released_declaration_excuses_an_ordinary_failure_alone(suite, monkeypatch, plant, status):
    monkeypatch.undo()
    outcome = suite.with_fault(plant).check(CASE)
    verdict = apply_known(read_known(RELEASED / "baselines"), outcome, CASE.id, "outputs", NATIVE, "cpu")
    assert verdict.status is status, verdict.summary


@pytest.mark.parametrize("gate", ["throughput", "cost"])
def test_a_declared_outputs_failure_is_known_in_the_gates_that_check_outputs_first(suite, monkeypatch, gate):
    monkeypatch.undo()
    plant = "tests.faults:scale_six_percent_off"
    if gate == "cost":
        outcome = suite.with_fault(plant).cost(suite.scenario(CASE), CostPlan(CASE.spec, 2, 0), Thresholds(suite.store))
    else:
        outcome = suite.with_fault(plant).check_throughput(CASE)
    declared = [KnownFailure("gemma-*", "why")]
    verdicts = [apply_known(declared, each, CASE.id, gate, NATIVE, "cpu") for each in (outcome, crash("while timed"))]
    assert [each.status for each in verdicts] == [Status.KNOWN, Status.REGRESSION]


def test_declarations_at_once_lose_nothing(monkeypatch):
    monkeypatch.setattr("gaudi_models.cli.main.interrupted_by_sigterm", contextlib.nullcontext)  # for the main thread
    words = [["baselines", "known", "add", f"case{number}-*", "--reason", "why"] for number in range(24)]
    with ThreadPoolExecutor(8) as threads:
        assert set(threads.map(main, words)) == {0}
    assert len(read_known(Path("baselines"))) == 24


def test_known_failures_are_declared_and_withdrawn(command):
    assert command("baselines", "known", "add", "llama-tiny-misspelt", "--reason", "why")[0] == 2
    for reason in ("first", "second"):
        assert command("baselines", "known", "add", CASE.id, "--reason", reason, "--device", "hpu")[0] == 0
    [known] = read_known(Path("baselines"))
    assert known.reason == "second"
    assert [known.covers(CASE.id, "outputs", NATIVE, device) for device in ("hpu", "cpu")] == [True, False]
    assert [command("baselines", "known", "remove", CASE.id)[0] for _ in range(2)] == [0, 2]


@pytest.mark.parametrize(
    ("entry", "place"),
    [
        ({"gate": "Outputs"}, "failures.0.gate"),
        ({"devcie": "hpu"}, "failures.0.devcie"),
        ({"seen": {"a": [{"symptom": NUMBERS, "szie": 2}]}}, "szie"),
    ],
)
def test_a_slip_in_a_declaration_is_named(command, entry, place):
    edit_json(write_known(Path("baselines"), []), failures=[{"cases": "*", "reason": "why"} | entry])
    status, output = command("baselines", "list")
    assert (status, place in output) == (2, True)
