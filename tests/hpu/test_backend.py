"""The backend on the emulated card: which kernel calls the flags turn into, and what the matrix does not reach."""

import contextlib
import gc
import os
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock, patch

import pytest
import torch
from transformers.utils import import_utils

from gaudi_models.base.request import Request
from gaudi_models.cli.main import build_parser
from gaudi_models.cli.model_flags import run_options
from gaudi_models.engines.native.engine import NativeEngine
from gaudi_models.engines.workers import jobs
from gaudi_models.runtime.backends.compiler import RegionCompiler
from gaudi_models.runtime.generation import profiling
from gaudi_models.runtime.generation.scoring import score_pairs
from gaudi_models.runtime.parallel.group import join_ranks
from gaudi_models.suite.gates.counts import judge_counts
from gaudi_models.suite.samples.specs import TINY
from tests.helpers import CACHE_MODES, PROMPTS, load_engine

pytestmark = pytest.mark.card(emulated=True, mode="lazy")
FLASH = "--use_flash_attention"


def kernel_calls(flags, family="qwen2_moe"):
    """By kernel, the arguments of each call in a padded prefill and one decode step."""
    words = f"generate --model M --device hpu-emulated --use_kv_cache {flags}".split()
    engine = NativeEngine(TINY[family].checkpoint(), run_options(build_parser().parse_args(words)))
    bridge, experts = engine.backend.bridge, Mock(wraps=torch.nn.functional.silu)
    with (
        patch.object(bridge.attention, "apply", wraps=bridge.attention.apply) as attention,
        patch.object(bridge.rope, "apply", wraps=bridge.rope.apply) as rope,
        patch.object(bridge.rms_norm, "apply", wraps=bridge.rms_norm.apply) as rms_norm,
        patch.dict("gaudi_models.runtime.emulator.kernels._ACTIVATIONS", silu=experts),
    ):
        engine.generator.generate(Request([[5, 6, 7], [8]], 2))
    kernels = {"attention": attention, "rope": rope, "rms_norm": rms_norm, "experts": experts}
    return {name: [call.args for call in kernel.call_args_list] for name, kernel in kernels.items() if kernel.called}


@pytest.mark.parametrize("family", ["gemma2", "gpt_oss"])
def test_a_soft_cap_sinks_and_clamps_stay_out_of_the_kernels(card, family):
    assert kernel_calls(f"{FLASH} --flash_attention_causal_mask --bf16", family).keys() == {"rope", "rms_norm"}


@pytest.mark.parametrize("family", [family for family in TINY if family not in ("gemma2", "gpt_oss")])
def test_every_other_family_asks_for_the_fp32_softmax_in_bf16(card, family):
    assert {args[7] for args in kernel_calls(f"{FLASH} --bf16", family)["attention"]} == {"fp32"}


@pytest.mark.parametrize(
    ("flags", "mode"),
    [("", "None"), ("--bf16 --attn_softmax_bf16", "None"), ("--bf16 --flash_attention_fast_softmax", "fast")],
)
def test_the_other_softmax_modes(card, flags, mode):
    assert {args[7] for args in kernel_calls(f"{FLASH} {flags}")["attention"]} == {mode}


def test_the_causal_flag_and_recompute_apply_to_prefill_alone(card):
    prefill, *_, decode = kernel_calls(f"{FLASH} --flash_attention_causal_mask --flash_attention_recompute")[
        "attention"
    ]
    mask, _, causal, _, _, recompute, lengths, side = prefill[3:]
    assert (mask, causal, recompute, lengths.tolist(), side) == (None, True, True, [3, 1], "left")
    mask, _, causal, _, _, recompute, lengths, _ = decode[3:]
    assert (mask.shape, causal, recompute, lengths) == ((2, 1, 1, 4), False, False, None)


@pytest.mark.parametrize(
    ("flags", "fused"),
    [
        (FLASH, "attention rope rms_norm experts"),
        ("--plain_ops rope", "rms_norm experts"),
        ("--plain_ops rms_norm experts", "rope"),
    ],
)
def test_each_fused_op_has_a_switch(card, flags, fused):
    assert list(kernel_calls(flags)) == fused.split()


@pytest.mark.parametrize("mode", ["no_cache", "no_cache_bucketed"])
def test_graphs_without_a_cache_give_the_cpus_tokens(card, mode):
    folder, request = TINY["mistral"].checkpoint().folder, Request(PROMPTS, 12)
    engine = load_engine(folder, device="hpu-emulated", attention="flash_causal", graphs=True, **CACHE_MODES[mode])
    assert engine.generator.generate(request).token_ids == load_engine(folder).generator.generate(request).token_ids


def test_scoring_replays_one_graph_for_a_bucket(card):
    folder, pairs = TINY["gemma"].checkpoint().folder, [(prompt, prompt[-3:]) for prompt in PROMPTS]
    engines = load_engine(folder, device="hpu-emulated", attention="flash", graphs=True), load_engine(folder)
    found, expected = ([score for score, _ in score_pairs(e.generator.runner, pairs, 1, [64], True)] for e in engines)
    assert found == pytest.approx(expected, abs=1e-3)
    assert engines[0].backend.graph_count == 1


def test_a_case_with_graphs_leaves_nothing_on_the_card_for_the_next(card):
    def run(family, **options):
        setup = jobs.Setup(str(TINY[family].checkpoint().folder), replace(card.options, reuse_cache=True, **options))
        jobs.serve_freely(setup, Request(PROMPTS, 4))
        return card.memory().allocated

    gc.collect()
    gc.disable()  # or a chance collection could hide a leak
    try:
        alone = run("gemma")
        assert run("qwen2_moe", graphs=True) > alone
        assert run("gemma") == alone
    finally:
        gc.enable()


def counts_of(folder, **options):
    engine, request = load_engine(folder, device="hpu-emulated", **options), Request(PROMPTS, 2)
    return judge_counts(request, engine.generate_counted(request)[1], engine.backend.options, 1, 2, 64)


def test_an_op_that_falls_back_to_the_cpu_is_named(card):
    folder, problem = TINY["gemma"].checkpoint().folder, "these ops fell back from the card to the CPU: argmax"
    with patch.dict(os.environ, PT_HPU_PLACE_ON_CPU="argmax"):
        assert problem in counts_of(folder)
    assert problem not in counts_of(folder)


@pytest.mark.card(mode="eager")
def test_single_ops_are_not_counted_as_compiled_and_the_backend_says_so(card):
    before = card.bridge.compiled_shapes()
    torch.ones(1239, device="hpu").exp()
    assert (card.bridge.compiled_shapes() - before, card.compiled_shapes) == (0, None)


def test_a_profile_is_saved_though_the_plugin_wraps_its_export(card):
    checkpoint = TINY["gemma"].checkpoint()
    generator = load_engine(checkpoint.folder, device="hpu-emulated").generator
    with tempfile.TemporaryDirectory() as folder, patch.object(profiling, "batch_requests") as requests:
        requests.return_value = [(Request(PROMPTS, 4), None)]
        profiling.profile(generator, None, None, profiling.ProfilePlan(1, 1, False, False), path := Path(folder, "t"))
        assert "aten::embedding" in path.read_text()


@pytest.mark.card(mode="eager")
def test_regions_are_counted_after_transformers_has_replaced_torch_compile(card):
    replaced = [(torch, name) for name in ("compile", "gather", "scatter", "take_along_dim")]
    replaced += [(torch.Tensor, "gather"), (torch.Tensor, "scatter"), (torch.linalg, "cholesky")]
    with contextlib.ExitStack() as restoring:
        for owner, name in replaced:
            restoring.enter_context(patch.object(owner, name, getattr(owner, name)))
        with patch.object(import_utils, "_is_package_available", return_value=(True, "9.0")):
            assert import_utils.is_torch_hpu_available.__wrapped__()
        assert torch.compile.__name__ == "hpu_backend_compile"
        compiler = RegionCompiler("hpu_backend", static=True)
        assert (compiler.run(torch.neg, card.upload([1])).item(), compiler.graph_count) == (-1, 1)


@pytest.mark.card(ranks=2)
def test_deepspeed_leaves_no_deterministic_algorithms_behind(card):
    join_ranks(card, deepspeed=True)
    assert not torch.are_deterministic_algorithms_enabled()
