"""pytest itself, run as a user runs it."""

import shutil
from unittest.mock import patch

import pytest

from gaudi_models.errors import GaudiModelsError
from gaudi_models.suite.cases.case import Case
from gaudi_models.suite.results import NotRun
from gaudi_models.suite.samples.specs import FULL, NAMED, SMALL_MODEL, ModelSpec
from tests.helpers import ROOT, run_program

CASE = "gemma-tiny-flash-reuse-bucket_internal-tp1-bf16"
SMALL_CASE = "llama-small-flash_causal-reuse-bucket_internal-tp1-bf16"


def run_pytest(*words, cwd=ROOT, **variables):
    done = run_program("pytest", "-p", "no:cacheprovider", "--device", "cpu", *words, cwd=cwd, **variables)
    return done.returncode, done.stdout + done.stderr


def run_matrix(*words, **variables):
    return run_pytest("tests/test_matrix.py", *words, **variables)


def test_a_missing_baseline_fails_and_names_the_command():
    status, output = run_matrix("--case", "qwen2-full_7b-flash-reuse-bucket_internal-tp1-bf16")
    assert status == 2
    assert "gaudi-models baselines record --tier full --only qwen2-full_7b" in output


def test_a_selection_in_which_nothing_ran_fails():
    assert run_matrix("-k", "no_such_family")[0] == 2


def test_a_device_that_is_not_there_fails():
    status, output = run_matrix("--device", "cuda", CUDA_VISIBLE_DEVICES="")
    assert status == 2
    assert "this host has 0" in output


@pytest.mark.nightly
@pytest.mark.parametrize(("ci", "expected"), [(None, 0), ("true", 2)])
def test_without_a_network_the_tiny_tier_runs_and_only_ci_fails(tmp_path, ci, expected):
    chosen = f"test_outputs[{CASE}] or test_outputs[{SMALL_CASE}]"
    status, output = run_matrix("-k", chosen, HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path), CI=ci)
    assert status == expected
    assert "1 passed" in output
    assert "left out: HuggingFaceTB/SmolLM2-135M-Instruct" in output


@pytest.mark.nightly
def test_a_broken_contract_fails_with_the_ranks_traceback(tmp_path):
    shutil.copy(ROOT / "conftest.py", tmp_path)
    (tmp_path / "test_wrong.py").write_text("def test_wrong(card):\n    assert card.bridge.generation == 'GAUDI9'\n")
    status, output = run_pytest("--device", "hpu-emulated", "--hpu-mode", "lazy", "--gate", "contract", cwd=tmp_path)
    assert status == 1
    assert "the contract does not hold on hpu-emulated" in output
    assert "AssertionError" in output


@pytest.mark.nightly
def test_workers_record_a_baseline_once(tmp_path):
    cases = ("--case", CASE, "--case", CASE.replace("bf16", "fp32"))
    status, output = run_matrix("-n", "2", *cases, "--update-baselines", "--baselines", tmp_path)
    assert status == 0, output
    assert output.count("wrote ") == 1
    assert [path.name for path in tmp_path.rglob("*.*")] == ["gemma-tiny.json"]


@pytest.mark.nightly
def test_a_result_that_fails_against_the_reference_updates_nothing(tmp_path):
    shutil.copy(ROOT / "conftest.py", tmp_path)
    (tmp_path / "test_faulty.py").write_text(
        "def test_outputs(suite, output_case, expect_pass):\n"
        "    expect_pass(suite.with_fault('tests.faults:scale_six_percent_off').check_outputs(output_case))\n"
    )
    status, output = run_pytest(
        "--case", CASE, "--update-baselines", "--locate", "0", cwd=tmp_path, PYTHONPATH=str(ROOT)
    )
    assert status == 1
    assert "refused to write" in output
    assert not (tmp_path / "baselines").exists()


def test_an_install_changes_nothing_for_other_projects(tmp_path):
    (tmp_path / "test_other.py").write_text("import sys\ndef test(): assert 'gaudi_models' not in sys.modules")
    assert run_program("pytest", cwd=tmp_path).returncode == 0
    assert "--world-size" in run_program("pytest", "-p", "gaudi_models.plugin", "--help", cwd=tmp_path).stdout


@pytest.mark.nightly
def test_the_example_of_another_repository_keeps_its_own_baselines(make_tiny, tmp_path):
    project, model = shutil.copytree(ROOT / "examples/own_suite", tmp_path / "theirs"), make_tiny("qwen3", seed=1)
    settings = project / "pytest.ini"
    settings.write_text(settings.read_text().replace(SMALL_MODEL, str(model)))
    words = ["-k", "eager and tp1 and not graphs"]
    status, output = run_pytest(*words, "--update-baselines", cwd=project)
    assert status == 0, output
    [stored] = (project / "baselines/outputs").iterdir()
    stored.write_text(stored.read_text().replace('"finish_reason": "length"', '"finish_reason": "stop"'))
    assert run_pytest(*words, "-x", cwd=project)[0] == 1


def test_a_checkpoint_of_terabytes_is_fetched_only_if_it_is_named(suite, command, tmp_path):
    with patch.object(ModelSpec, "files", autospec=True, side_effect=GaudiModelsError("offline")) as fetch:
        _, output = command("baselines", "record", "--tier", "full", "--baselines", tmp_path)
    assert {*FULL} - {call.args[0] for call in fetch.call_args_list} == {NAMED["deepseek_v3-full_671b"]}
    assert "left out deepseek_v3-full_671b" in output
    with pytest.raises(NotRun, match="--only deepseek_v3-full_671b"):
        suite.references.require(suite.scenario(Case(NAMED["deepseek_v3-full_671b"])))
