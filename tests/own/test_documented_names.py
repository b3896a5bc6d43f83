"""What the first release's manual shows keeps its name. tests/released holds that release's files."""

import argparse
import inspect
import json
import pkgutil
import re
import sys
from dataclasses import fields
from pathlib import Path

import pytest

import gaudi_models
from gaudi_models.cli.main import build_parser
from gaudi_models.engines.registry import ENTRY_POINT_GROUP
from gaudi_models.plugin.cases import CASE_FIXTURES
from gaudi_models.suite import evidence
from gaudi_models.suite.cases.case import is_case_id
from gaudi_models.suite.samples.specs import TINY
from tests.helpers import ROOT, run_program

FLAGS = json.loads((Path(__file__).parent / "documented_flags.json").read_text())  # by command
MEMBERS = {
    "gaudi_models": "from_pretrained GaudiModelsError",
    "gaudi_models.errors": "GaudiModelsError",
    "gaudi_models.cli.main": "main",
    "gaudi_models.engines:Engine": "cannot open describe generate can_sample takes_stop_tokens reports_raw_logprobs",
    "gaudi_models.engines:GeneratedRow": "token_ids top_logprobs finish_reason text",
    "gaudi_models.engines:Request": "prompts max_new_tokens pad_to pad_token_id stop_token_ids sampling",
    "gaudi_models.engines:RunOptions": "device dtype attention use_kv_cache reuse_cache bucket_size graphs compile",
    "gaudi_models.engines:Setup": "folder options world_size",
    "tests.faults": "scores_rounded_to_bf16",
    "tests.hpu.faults": "default_softmax",
}
PYTEST_OPTIONS = """device engine engine-python base-url served-model server-dtype server-timeout world-size tier gate
    case model nightly hpu-mode emulated-card emulated-release report-dir earlier locate cards shard resume plant
    update-baselines baselines eval-data case-timeout"""
TARGETS = """check test test_nightly test_perf test_faults test_peers test_hpu test_segmentation test_gaudi_stack bench
    baselines lint hpu_environment hpu_thresholds optimum_habana_environment"""
VARIABLES = """HF_TOKEN QUANT_CONFIG OPENAI_API_KEY CI HABANA_VISIBLE_MODULES PT_HPU_LAZY_MODE GAUDI_MODELS_CACHE
    GAUDI_MODELS_EVAL_DATA GAUDI_MODELS_LOCKS GAUDI_MODELS_REPORTS"""
SYMPTOMS = """wrong numbers, a wrong ending, a wrong choice of token, wrong draws, wrong prompt ids, a wrong text,
    needless work, worse lm-eval results, a wrong use of FP8, a higher cost of quantisation, a wrong loss,
    wrong gradients, a slowdown, a crash with"""
IDS = """qwen2_moe-tiny-flash-reuse-bucket_internal-tp4-bf16 llama-custom_mine-flash-no_reuse-bucket_none-tp1-bf16-chat
    qwen2-full_7b-eager-no_reuse-bucket_external-tp8-fp32-graphs-all_logits-long clipseg-tiny-bf16-graphs
    llama-small-flash_causal-reuse-bucket_none-tp2-bf16-fp8_per_channel-flash_fp8-lazy_mode-emulated_gaudi3
    llama-tiny-flash-no_reuse-bucket_none-tp2-bf16-finetune-train_ulysses_zero3-checkpointing"""
KEYWORDS = {
    **dict.fromkeys(("revision", "token", "peft_model", "quant_config", "hpu_mode", "torch_dtype")),
    **{"device": "cpu", "dtype": "float32", "attn_implementation": "eager", "bucket_size": 0},
    **{"attn_batch_split": 1, "decode_attn_batch_split": 1, "emulated_card": None, "emulated_release": None},
    **dict.fromkeys(
        """use_flash_attention flash_attention_causal_mask flash_attention_recompute flash_attention_fast_softmax
        flash_attention_fp8 attn_softmax_bf16 reuse_cache bucket_internal trim_logits use_hpu_graphs limit_hpu_graphs
        torch_compile tensor_parallel fused_qkv use_fused_rope use_fused_rms_norm""".split(),
        False,
    ),
}


def lacking(names, found):
    return [name for name in names.split() if name not in found]


@pytest.mark.parametrize("command", FLAGS)
def test_commands_take_their_flags_in_both_spellings(command):
    parser = build_parser()
    for word in command.split():
        [choices] = (each.choices for each in parser._actions if isinstance(each, argparse._SubParsersAction))
        parser = choices[word]
    taken = {flag[2:] for action in parser._actions for flag in action.option_strings}
    assert lacking(f"{FLAGS[command]} {FLAGS[command].replace('_', '-')}", taken) == []


@pytest.mark.parametrize("place", MEMBERS)
def test_imported_names(place):
    found = pkgutil.resolve_name(place)
    names = dir(found) + [each.name for each in fields(found)] if "__dataclass_fields__" in dir(found) else dir(found)
    assert lacking(MEMBERS[place], names) == []


def test_the_plugins_options_and_fixtures(pytestconfig, suite):
    assert lacking(PYTEST_OPTIONS.replace("-", "_"), vars(pytestconfig.option)) == []
    assert lacking("output_case eval_case throughput_case cost_case training_case", CASE_FIXTURES) == []
    for gate in ("outputs", "scores", "throughput", "cost", "training", "segmentation"):
        assert list(inspect.signature(getattr(suite, f"check_{gate}")).parameters) == ["case"]


def test_targets_variables_symptoms_and_ids():
    source = "".join(path.read_text() for path in (ROOT / "gaudi_models").rglob("*.py"))
    assert lacking(VARIABLES, re.findall(r'"([A-Z_]+)"', source)) == []
    assert lacking(TARGETS, re.findall(r"(?m)^(\w+):", (ROOT / "Makefile").read_text())) == []
    assert [each for each in re.split(r",\s+", SYMPTOMS) if each not in vars(evidence).values()] == []
    assert [each for each in IDS.split() if not is_case_id(each)] == []
    assert ENTRY_POINT_GROUP == "gaudi_models.engines"
    assert run_program(sys.executable, "-m", "gaudi_models", "--version").stdout.strip() == gaudi_models.__version__


def test_the_model_and_its_cache():
    model = gaudi_models.from_pretrained(TINY["llama"].files().folder, **KEYWORDS)
    methods = """generate save_pretrained allocate_kv_cache reorder_kv_cache update_sincos_cache generation_config
        gradient_checkpointing_enable enable_sequence_parallel"""
    assert lacking(methods, dir(model)) == []
    assert lacking("get_seq_length reorder_cache crop reset", dir(model.allocate_kv_cache(1, 8, 4))) == []
