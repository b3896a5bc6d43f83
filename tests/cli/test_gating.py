"""`eval` and `signoff`, when they are asked for a gate."""

import shutil

import pytest
from safetensors.torch import load_file, save_file

from gaudi_models.runtime.models.checkpoint import DecoderCheckpoint
from gaudi_models.suite.samples.gptq import Packing, build_gptq
from gaudi_models.suite.samples.specs import TINY
from tests.edits import edit_middle_rows
from tests.helpers import ROOT

SHIPPED = "--baselines", ROOT / "baselines"


@pytest.fixture
def evaluate(command, eval_data, tmp_path):
    folder = shutil.copytree(TINY["gemma"].checkpoint().folder, tmp_path / "model")
    usual = "--device", "cpu", "--tasks", "piqa", "--limit", 2, "--batch_size", 8, "-o", tmp_path / "out.json"
    return lambda *words: command("eval", "--model", folder, *usual, *eval_data, *words)


def test_a_named_folder_has_to_judge(evaluate, tmp_path, monkeypatch):
    status, output = evaluate("--baselines", tmp_path / "baselnes")
    assert (status, "baselnes" in output) == (2, True)
    assert evaluate("--baselines", tmp_path)[0] == 2
    monkeypatch.chdir(tmp_path)
    status, output = evaluate()
    assert (status, "Not judged: 2 rows and 4 steps" in output) == (0, True)


def test_it_has_to_judge_every_question(evaluate):
    status, output = evaluate(*SHIPPED)
    assert (status, "Judged: 2 rows and 4 steps" in output) == (0, True)
    status, output = evaluate(*SHIPPED, "--limit", 40)
    assert (status, "lacks questions of piqa" in output) == (2, True)


def test_new_embedding_rows_are_no_regression_of_the_scores(evaluate, tmp_path):
    edit_middle_rows(tmp_path / "model")
    status, output = evaluate(*SHIPPED)
    assert (status, "the checkpoint has changed" in output) == (2, True)


@pytest.mark.nightly
def test_signoff_stores_an_honest_cost_and_never_a_ruined_one(command, make_tiny, eval_data, tmp_path):
    plain, packed, kept = make_tiny("llama", intermediate_size=160), tmp_path / "packed", tmp_path / "kept"
    packed.mkdir()
    kept.mkdir()
    build_gptq(DecoderCheckpoint(plain), packed, Packing())
    words = ["signoff", "--model", packed, "--unquantized", plain, "--device", "cpu", "--windows", 2, "--rows", 1]
    words += [*eval_data, "--baselines", kept]
    status, output = command(*words)
    assert (status, "no cost is stored" in output) == (2, True), output
    assert command(*words, "--update_baselines")[0] == 0
    tensors = load_file(packed / "model.safetensors")
    tensors |= {name: each * -3 for name, each in tensors.items() if name.endswith("scales")}
    save_file(tensors, packed / "model.safetensors", metadata={"format": "pt"})
    assert command(*words, "--update_baselines")[0] == 1
    assert len(list((kept / "cost").iterdir())) == 1
