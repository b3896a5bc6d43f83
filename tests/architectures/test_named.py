"""The architectures that people ship: in bf16, and through `check --engine transformers`."""

import json
import re
from dataclasses import asdict

import pytest

from gaudi_models.base.options import RunOptions
from gaudi_models.base.request import Request
from gaudi_models.engines.protocol import Setup
from gaudi_models.engines.stock import StockEngine
from gaudi_models.errors import UnavailableError
from gaudi_models.inputs.checkpoint import Checkpoint
from gaudi_models.inputs.text import load_tokenizer
from gaudi_models.suite.results import Status
from tests.architectures.building import build
from tests.architectures.judging import PROMPTS, judged, runs

QUICK = ["gpt2", "deepseek_v3", "gemma3"]
SLOW = ["phi3", "granite", "deepseek_v2", "gpt_oss", "qwen3_5", "llama4", "qwen2_5_vl", "bamba", "mistral3"]
CHECK = ["--engine", "transformers", "--device", "cpu", "--world_size", 1]


@pytest.mark.parametrize("model_type", [*QUICK, *(pytest.param(each, marks=pytest.mark.nightly) for each in SLOW)])
def test_a_healthy_run_in_bf16_passes_and_a_damaged_one_fails(model_type, tmp_path):
    healthy, damaged = judged(tmp_path, runs(build(model_type, tmp_path), "bfloat16", steps=16))
    assert (healthy.status, damaged.status) == (Status.PASS, Status.REGRESSION), (healthy.summary, damaged.summary)


@pytest.mark.nightly
@pytest.mark.parametrize("model_type", QUICK + SLOW)
def test_check_passes_transformers_itself(model_type, command, tmp_path):
    status, printed = command("check", "--model", build(model_type, tmp_path / "model"), *CHECK)
    assert status == 0, printed
    assert all(re.search(rf"{dtype}\S* +pass", printed) for dtype in ("fp32", "bf16", "chat")), printed


@pytest.mark.parametrize(
    ("model_type", "options", "ranks", "reason"),
    [
        ("gpt_oss", {"attention": "flash"}, 1, "it has no SDPA for this model"),
        ("mamba", {"reuse_cache": True}, 1, "it has no static cache for this model"),
        ("gpt2", {}, 2, "AutoTP has no plan for this model"),
        ("olmo2", {}, 2, "AutoTP has no plan for this model"),
        ("granite", {"attention": "flash"}, 2, None),
    ],
)
def test_the_engine_says_what_it_lacks_for_a_model(model_type, options, ranks, reason, tmp_path):
    options = RunOptions(device="cpu", use_kv_cache=True, trim_logits=True, **options)
    assert StockEngine.cannot(Setup(str(build(model_type, tmp_path)), options, ranks)) == reason


def test_a_model_that_takes_no_padding_runs_its_rows_alone(tmp_path):
    engine = StockEngine.open(Setup(str(build("bart", tmp_path)), RunOptions(device="cpu", use_kv_cache=True)))
    assert engine.generate(Request(PROMPTS, 4)) == [engine.generate(Request([each], 4))[0] for each in PROMPTS]
    assert engine.notes() == ["this model takes no padding, so each row ran alone"]


@pytest.fixture
def gpt2(leave_out):
    try:
        return Checkpoint.find("openai-community/gpt2")
    except UnavailableError as error:
        leave_out(str(error))


@pytest.mark.nightly
def test_check_passes_on_the_real_gpt2(gpt2, command):
    status, printed = command("check", "--model", "openai-community/gpt2", "--engine", "transformers")
    assert status == 0, printed


@pytest.mark.nightly
def test_the_real_gpt2_fails_a_tight_limit_without_one_attention_layer(gpt2, command, tmp_path):
    prompts = [load_tokenizer(gpt2).encode("The first thing that a new user of a library does is to read the")]
    found = []
    for rows in runs(gpt2.folder, prompts=prompts, steps=32):
        (path := tmp_path / "run.jsonl").write_text(json.dumps(asdict(rows[1])))
        found.append(command("check", "--model", "openai-community/gpt2", "--recorded", path))
    assert [status for status, _ in found] == [0, 1], found
    assert float(re.search(r"over the limit of ([\d.e-]+\d)", found[1][1])[1]) < 0.001
