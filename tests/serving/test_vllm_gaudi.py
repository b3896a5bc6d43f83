"""A real vllm-gaudi on the emulated card. VLLM_GAUDI_PYTHON names the interpreter that has it."""

import os
import re
from pathlib import Path

import pytest

from gaudi_models.report.run_file import read_run
from gaudi_models.suite.evidence import CHOICE, DRAWS, MIN_P_DRAWS, NUMBERS
from gaudi_models.suite.results import Status
from tests.architectures.building import build
from tests.helpers import run_program

PYTHON = os.environ.get("VLLM_GAUDI_PYTHON", "")
ENGINE = "--engine", "vllm", "--device", "hpu-emulated", f"--engine-python={PYTHON}"
PLAIN = "llama-tiny_wide-flash-no_reuse-bucket_none-tp1-bf16"
CONTIGUOUS = "llama-tiny_wide-flash-no_reuse-bucket_external-tp1-bf16-chunked_prefill-small_cache"
HOUR = 3600

pytestmark = [pytest.mark.nightly, pytest.mark.skipif(not PYTHON, reason="left out: VLLM_GAUDI_PYTHON is not set")]


def planted(fault):
    paths = str(Path(__file__).with_name("gaudi_plugin")), os.environ.get("PYTHONPATH")
    return {"PLANTED_FAULT": fault, "PYTHONPATH": os.pathsep.join(filter(None, paths))}


def judged(reports, *words, **variables):
    run_program("pytest", *ENGINE, f"--report-dir={reports}", *words, timeout=HOUR, **variables)
    return read_run(reports / "run.json").results


def gemma_3(scratch, window):
    """With a tied head, random weights would only repeat the last token."""
    settings = {"head_dim": 32, "max_position_embeddings": 1024, "tie_word_embeddings": False}
    return build("gemma3_text", scratch / "gemma3", sliding_window=window, **settings)


def faults_in(results):
    """By workload."""
    failed = (each for each in results if each.status is not Status.PASS)
    return {each.axes.get("workload"): each.evidence.symptoms for each in failed}


def resumes_wrongly(result):
    """The last wave of `preemption` makes a request resume from the prefix cache."""
    return {"preemption", "prefix_cache"} <= set(result.axes.values()) and result.summary.startswith("wave 3, ")


def assert_only_its_own_faults_show(results):
    """Which rows share a step, and which request is preempted, depend on timing."""
    faults = faults_in(each for each in results if not resumes_wrongly(each))
    assert {CHOICE} <= set(faults.pop("neighbours")) <= {CHOICE, DRAWS}
    assert faults == {"chat": [MIN_P_DRAWS]}


@pytest.mark.parametrize(
    ("model", "words"),
    [
        ("llama-tiny", ()),
        ("qwen2-tiny", ()),
        ("qwen3-tiny", ()),
        ("mistral-tiny", ("--emulated-card", "gaudi3")),
        ("qwen3_moe-tiny", ("--emulated-card", "gaudi3")),
        ("llama-tiny and not compile", ("--world-size", 4)),
    ],
    ids=str,
)
def test_each_model_passes_but_for_its_own_faults(tmp_path, model, words):
    """A compiled server warms up for five minutes on one tiny rank, so four ranks have none."""
    assert_only_its_own_faults_show(judged(tmp_path, "-k", model, *words))


def test_real_weights_pass(tmp_path):
    """A step of 30 layers takes seconds on the emulator, so they get the plain prompts alone."""
    case = "llama-small-flash-no_reuse-bucket_none-tp1-bf16-prefix_cache-chunked_prefill-small_cache"
    [result] = judged(tmp_path, "--hpu-mode", "eager", "--case", case)
    assert result.status is Status.PASS, result.summary


def test_gemma_3_passes_but_for_its_own_faults(tmp_path):
    results = judged(tmp_path, f"--model={gemma_3(tmp_path, window=1024)}", "-k", "not compile")
    assert_only_its_own_faults_show(results)


def test_its_own_window_is_wrong_in_decode(tmp_path):
    results = judged(tmp_path, f"--model={gemma_3(tmp_path, window=256)}", "-k", "prefix_cache and blocks")
    assert faults_in(results) == {"blocks": [NUMBERS]}
    assert min(row.step for row in results[0].evidence.bad_rows) > 0


@pytest.mark.parametrize(
    ("fault", "case", "status", "words"),
    [
        ("reads_the_first_blocks", f"{CONTIGUOUS}-preemption", Status.REGRESSION, "KL"),
        ("warms_up_no_decode", f"{PLAIN}-compile-prefix_cache-warm_up", Status.REGRESSION, "warm-up left out decode"),
        ("calls_an_unknown_op", f"{PLAIN}-prefix_cache", Status.ERROR, "the emulated card lacks (softmax_of_tomorrow)"),
    ],
)
def test_a_fault_is_a_regression_and_a_missing_op_is_none(tmp_path, fault, case, status, words):
    [result] = judged(tmp_path, "--hpu-mode", "eager", "--case", case, **planted(fault))
    assert (result.status, words in result.summary) == (status, True), result.summary


def test_triage_names_the_layer(tmp_path):
    words = "triage", *ENGINE, "--hpu-mode", "eager", f"{PLAIN}-prefix_cache"
    done = run_program("gaudi-models", *words, cwd=tmp_path, timeout=HOUR, **planted("second_mlp_too_large"))
    assert done.returncode == 1, done.stdout
    assert re.search("Layer: .*layer 1.*MLP output", done.stdout), done.stdout
