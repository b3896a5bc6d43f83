import json
import re

import pytest
import torch

from gaudi_models.base.request import Request
from gaudi_models.suite.samples.specs import TINY
from gaudi_models.triage.trace.flags import score_flags, tensor_flags
from gaudi_models.triage.trace.measures import describe
from gaudi_models.triage.trace.passes import trace_passes
from gaudi_models.triage.trace.record import read_trace
from tests.helpers import PROMPTS, edit_json, load_engine, run_program
from tests.triage.faults import nan_in


@pytest.fixture
def trace(command, tmp_path):
    def run(name, *flags, model=None):
        path, folder = tmp_path / f"{name}.json", model or TINY["qwen2"].checkpoint().folder
        return *command("trace", "--device", "cpu", "--model", folder, "--batch_size", 2, "-o", path, *flags), path

    return run


def test_it_prints_every_weight_and_layer_and_flags_large_scores(trace):
    status, output, path = trace("a", "--bf16")
    [rank] = read_trace(path).ranks
    assert status == 0
    assert {f"model.{each.name}" for each in rank.weights} == set(TINY["qwen2"].checkpoint().tensor_files)
    assert all(each.name in output for each in rank.weights)
    assert [layer.attention.cache_length for each in rank.passes for layer in each.layers] == [41, 41, 42, 42]
    assert "the newest token sees [24, 24] keys" in output  # layer 1 has a window
    assert len(re.findall(r"^! +largest attention score +2\d{3}.*too large for bfloat16", output, re.MULTILINE)) == 2
    assert "eps 0.001" in output
    assert re.search(r"load [\d.]+ s.*prefill [\d.]+ ms.*memory [\d.]+ GB", output)


def test_a_nan_exits_with_1_and_its_first_place_is_named(trace, make_tiny):
    nan_in(folder := make_tiny("gemma"), "model.layers.1.mlp.up_proj.weight")
    status, output, path = trace("a", model=folder)
    assert status == 1
    assert "the first NaN or Inf is in layers.1.mlp.up_proj.weight" in output
    assert [layer.tensors[1].nans > 0 for layer in read_trace(path).ranks[0].passes[0].layers] == [False, True]


@pytest.mark.parametrize(
    ("values", "flags"),
    [
        ([1.0, -2.0], []),
        ([float("inf"), float("nan"), 1.0], ["1 NaN", "1 Inf"]),
        ([0.1] * 999 + [50.0], ["outliers, up to 334 times the mean size"]),
        ([300.0], ["beyond Gaudi 2's FP8 240"]),
        ([-500.0], ["beyond FP8's 448"]),
        ([7e4], ["beyond fp16's 65504"]),
    ],
)
def test_flags(values, flags):
    assert tensor_flags(describe("x", torch.tensor(values))) == flags


def test_scores_are_flagged_where_the_dtype_loses_differences_of_one():
    assert [bool(score_flags(*each)) for each in ((127, "bfloat16"), (128, "bfloat16"), (4e4, "float32"))] == [
        False,
        True,
        False,
    ]


def test_padding_caches_and_kernels_make_no_difference(trace, command):
    flags = ("--use_flash_attention", "--flash_attention_causal_mask", "--max_input_tokens", 70, "--trim_logits")
    status, output = command("trace", "--diff", trace("a")[2], trace("b", *flags, "--bucket_size", 32)[2])
    assert status == 0, output
    assert "attention: eager → flash_causal" in output


def test_a_diff_allows_for_bf16_and_names_where_rounded_scores_depart(trace, command):
    exact = trace("a")[2]
    assert command("trace", "--diff", exact, trace("b", "--bf16")[2])[0] == 0
    status, output = command("trace", "--diff", exact, trace("c", "--bf16", "--attn_softmax_bf16")[2])
    assert status == 1
    assert "They first differ at prefill, layer 0, attention output" in output


def test_a_diff_names_a_changed_epsilon(trace, command, make_tiny):
    paths = [trace(f"{eps}", model=make_tiny("llama", rms_norm_eps=eps))[2] for eps in (1e-3, 2e-3)]
    assert "first differ at prefill, layer 0, eps of input_layernorm" in command("trace", "--diff", *paths)[1]


def test_traces_that_cannot_be_compared_exit_with_2(trace, command):
    one, other = trace("a")[2], trace("b", "--prompt", "Another")[2]
    assert command("trace", "--diff", one, other)[0] == 2
    edit_json(other, version=99)
    status, output = command("trace", "--diff", one, other)
    assert (status, "upgrade" in output) == (2, True)


@pytest.mark.parametrize(
    ("damage", "status", "named"),
    [
        (lambda rank: rank["passes"][1].update(token_ids=[[7], [7]]), 2, "from decode step 1 on, the two ran on other"),
        (lambda rank: rank["passes"][0]["token_ids"].pop(), 2, "other prompts"),
        (lambda rank: rank["passes"].pop(), 2, "alone: decode step 1"),
        (lambda rank: rank["passes"][1]["layers"].pop(), 2, "alone: layer 1"),
        (lambda rank: rank["passes"][0]["head"].pop(), 2, "alone: prefill, logits"),
        (lambda rank: rank["weights"].pop(0), 2, "alone: embed_tokens.weight"),
        (lambda rank: rank["weights"][0].update(sketch=[float("nan")] * 16), 2, "finite"),
        (lambda rank: rank["passes"][0]["final_norm"].update(eps=0.5), 1, "first differ at prefill, eps of norm"),
    ],
)
def test_what_one_trace_lacks_does_not_agree(trace, command, tmp_path, damage, status, named):
    whole, damaged = trace("a")[2], tmp_path / "b.json"
    damage((values := json.loads(whole.read_text()))["ranks"][0])
    damaged.write_text(json.dumps(values))
    for pair in ((whole, damaged), (damaged, whole)):
        found, output = command("trace", "--diff", *pair)
        assert (found, named in output, "They agree" in output) == (status, True, False), output


@pytest.mark.parametrize(
    ("damage", "status"),
    [
        (lambda rank: rank["passes"][1]["head"][-1].update(nans=3), 1),
        (lambda rank: rank.update(passes=[]), 2),
        (lambda rank: rank.update(weights=[]), 2),
    ],
)
def test_what_both_traces_lack_does_not_agree(trace, command, damage, status):
    path = trace("a")[2]
    damage((values := json.loads(path.read_text()))["ranks"][0])
    path.write_text(json.dumps(values))
    assert command("trace", "--diff", path, path)[0] == status


def test_a_diff_looks_at_every_rank_and_the_checkpoint_and_ends_with_what_it_compared(trace, command):
    one, other = trace("a")[2], trace("b")[2]
    status, output = command("trace", "--diff", one, other)
    assert status == 0
    weights = len(TINY["qwen2"].checkpoint().tensor_files)
    assert output.endswith(f"Compared: ranks 1, passes 2, outputs 18, weights {weights}.\nNot compared: nothing.\n")

    [rank], [broken] = (json.loads(one.read_text())["ranks"] for _ in range(2))
    broken["passes"][1]["head"][-1]["mean_size"] *= 2
    edit_json(other, ranks=[rank, broken])
    assert [command("trace", "--diff", *pair)[0] for pair in ((one, other), (other, one))] == [1, 1]

    edit_json(other, ranks=[rank], fingerprint="0" * 16)
    status, output = command("trace", "--diff", one, other)
    assert (status, "other checkpoints" in output) == (2, True)


def test_tracing_changes_nothing_and_leaves_nothing_behind():
    engine, request = load_engine(TINY["qwen2_moe"].checkpoint().folder), Request(PROMPTS, 3)
    passes = trace_passes(engine.generator, request, lambda each: None)
    assert passes[1].token_ids == [row[:1] for row in engine.generator.generate(request).token_ids]
    assert not any(each._forward_hooks or each._forward_pre_hooks for each in engine.model.modules())
    assert "attend" not in vars(engine.backend)


@pytest.mark.nightly
def test_generate_debug_on_two_emulated_cards_agrees_with_one_cpu(trace, command, tmp_path):
    flags = ("--device", "hpu-emulated", "--use_hpu_graphs", "--use_kv_cache", "--world_size", 2, "--batch_size", 2)
    model, short = TINY["qwen2"].checkpoint().folder, ("--max_new_tokens", 4, "--warmup", 0, "--n_iterations", 1)
    done = run_program(
        "gaudi-models", "generate", "--model", model, "--debug", "--output_dir", tmp_path, *flags, *short
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.index("rank 1: hpu-emulated") < done.stdout.index("Prefill") < done.stdout.index("Throughput")
    assert len(read_trace(tmp_path / "trace.json").ranks) == 2
    assert command("trace", "--diff", trace("a")[2], tmp_path / "trace.json")[0] == 0
