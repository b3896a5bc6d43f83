"""`check`'s status, declarations and report, with made-up outcomes."""

import json

import pytest

from gaudi_models.report.folder import claimed
from gaudi_models.report.run_file import read_run
from gaudi_models.suite.evidence import NUMBERS, Evidence, Judged
from gaudi_models.suite.gates.outputs import replay
from gaudi_models.suite.reference.lookup import References
from gaudi_models.suite.results import Outcome, Status
from gaudi_models.suite.samples.specs import TINY
from gaudi_models.suite.session import Suite
from tests.suite.projects import green_files

RIGHT = Outcome(Status.PASS, "fine", evidence=Evidence(judged=Judged(2, 10)))
WRONG = Outcome(Status.REGRESSION, "KL 1", evidence=Evidence("", [NUMBERS], {NUMBERS: 3.0}, judged=Judged(2, 10)))


@pytest.fixture
def check(command, monkeypatch, tmp_path):
    """The cases take the given outcomes in turn, or raise them. The last one repeats."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("gaudi_models.engines.flags.resolve_device", lambda name: "cpu")
    monkeypatch.setattr(References, "requests", lambda *_: None)

    def run(*words, outcomes=(RIGHT,)):
        left = list(outcomes)

        def check_outputs(suite, case):
            if isinstance(outcome := left.pop(0) if len(left) > 1 else left[0], BaseException):
                raise outcome
            return outcome() if callable(outcome) else outcome

        monkeypatch.setattr(Suite, "check_outputs", check_outputs)
        return command("check", "--model", TINY["mistral"].checkpoint().folder, *words)

    return run


def test_the_table_ends_with_what_was_judged(check):
    status, output = check(outcomes=[Outcome(Status.NOT_RUN, "no template"), RIGHT])
    closing = ["Judged: 9 cases, 18 rows, 90 steps.", "Not judged: 1 case, 0 rows, 0 steps."]
    assert (status, output.splitlines()[-3:]) == (0, [*closing, "- 1 skipped, not run: no template"])
    assert check(outcomes=[Outcome(Status.NOT_RUN, "no template")])[0] == 2


def test_declarations_apply(check, command, tmp_path):
    (tmp_path / "baselines").mkdir()
    assert check(outcomes=[WRONG])[0] == 1
    assert command("baselines", "known", "add", "mistral-*", "--reason", "ticket 12")[0] == 0
    status, output = check(outcomes=[WRONG])
    assert (status, "10 known failure in" in output) == (0, True), output
    assert check()[0] == 1
    (tmp_path / "baselines").rename("mine")
    assert check("--baselines", "mine", outcomes=[WRONG])[0] == 0
    status, output = check("--baselines", "misspelt")
    assert (status, "misspelt is not a folder" in output) == (2, True)


@pytest.mark.parametrize("words", [[], ["--recorded", "run.jsonl"]])
def test_quant_config_is_not_ignored(check, monkeypatch, words):
    monkeypatch.setenv("QUANT_CONFIG", "maxabs_quant.json")
    status, output = check(*words)
    assert (status, "QUANT_CONFIG is set" in output, "signoff" in output) == (2, True, True)


def test_the_report_is_not_green_until_the_run_has_finished(check, tmp_path):
    reports, meanwhile = tmp_path / "reports", []
    assert (check("--report-dir", reports)[0], len(green_files(reports))) == (0, 4)
    check("--report-dir", reports, outcomes=[lambda: meanwhile.extend(green_files(reports)) or RIGHT])
    assert (meanwhile, len(green_files(reports))) == ([], 4)
    assert (check("--report-dir", reports, "--engine", "misspelt")[0], green_files(reports)) == (2, [])


@pytest.mark.parametrize(
    ("first", "cut", "expected"),
    [(RIGHT, KeyboardInterrupt(), 130), (RIGHT, OSError(), 2), (WRONG, KeyboardInterrupt(), 1), (WRONG, OSError(), 1)],
)
def test_a_check_that_is_cut_short(check, tmp_path, first, cut, expected):
    assert check("--report-dir", tmp_path, outcomes=[first, cut])[0] == expected
    assert (green_files(tmp_path), len(read_run(tmp_path).results), read_run(tmp_path).unreached) == ([], 1, 9)


def test_a_folder_in_use_is_left_to_its_run(check, tmp_path):
    with claimed(tmp_path):
        assert check("--report-dir", tmp_path)[0] == 0
    assert [path.parent.name for path in tmp_path.rglob("run.json")] == ["beside-1"]


@pytest.mark.parametrize("name", ["run.json", "junit.xml", "summary.md", "report.html"])
@pytest.mark.parametrize(("outcome", "expected"), [(RIGHT, 2), (WRONG, 1)])
def test_a_users_file_is_never_replaced_and_hides_no_regression(check, tmp_path, name, outcome, expected):
    check("--report-dir", tmp_path)
    (tmp_path / name).write_text("## My notes\n")
    status, output = check("--report-dir", tmp_path, outcomes=[outcome])
    assert (status, (tmp_path / name).read_text()) == (expected, "## My notes\n")
    assert f"{name} was not written by gaudi-models" in output


def test_a_recording_takes_the_engines_rounding_and_trust_in_code(check, monkeypatch, tmp_path):
    row = {"prompt_token_ids": [1], "token_ids": [2], "top_logprobs": [{"2": -1.0}], "finish_reason": "length"}
    row |= {"max_new_tokens": 1, "dtype": "bfloat16"}
    (tmp_path / "run.jsonl").write_text(f"{json.dumps(row)}\n{json.dumps(row | {'engine_rounds': ['cache']})}")
    seen = []
    monkeypatch.setattr(replay, "judge_recording", lambda *given: seen.extend(given) or RIGHT)
    assert check("--recorded", "run.jsonl", "--engine_rounds", "cache", "--trust_remote_code")[0] == 0
    assert (seen[0].trusts_code, [each.precision for each in seen[1].values()]) == (True, ["bfloat16+cache"] * 2)
    assert "line 2: its engine_rounds contradict" in check("--recorded", "run.jsonl", "--engine_rounds", "nothing")[1]
    assert "--prompts has nothing to act on" in check("--recorded", "run.jsonl", "--prompts", "a.txt")[1]
