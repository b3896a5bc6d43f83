"""Engines that round activations or the cache. The healthy runs are the libraries' own."""

import argparse
import json
import re

import pytest
import torch
import transformers

from gaudi_models.base.options import RunOptions
from gaudi_models.engines.flags import ENGINE_FLAGS, engine_words, read_engine
from gaudi_models.errors import OptionError
from gaudi_models.inputs.checkpoint import Checkpoint
from gaudi_models.inputs.quantization import declared_rounding
from gaudi_models.suite.reference import engine_rounding
from gaudi_models.suite.reference.formats import decoded
from gaudi_models.suite.reference.formats.rounding import Rounding
from gaudi_models.suite.reference.model import load_reference
from gaudi_models.suite.reference.precisions import PRECISIONS
from tests.formats.files import copy_of, edit_recording, edit_tensors
from tests.formats.write_files import record

ROUNDED = ["ct-fp8-tensor", "ct-fp8-dynamic", "ct-int8", "modelopt-fp8"]
BOTH = ("activations", "cache")


def status_of(command, folder, recording, **changes):
    return command("check", "--model", folder, "--recorded", edit_recording(recording, **changes))[0]


@pytest.mark.parametrize("name", ROUNDED)
def test_the_reference_rounds_as_the_formats_own_library_does(name, tmp_path):
    checkpoint = Checkpoint(copy_of(name, tmp_path))
    rows = [json.loads(line) for line in (checkpoint.folder / "rounded.jsonl").read_text().splitlines()]
    texts = torch.tensor([row["prompt_token_ids"] + row["token_ids"] for row in rows])
    expected = torch.tensor([[max(step.values()) for step in row["top_logprobs"]] for row in rows])

    def typical_error(model):
        logprobs = model(texts[:, :-1], use_cache=False).logits.log_softmax(-1).gather(2, texts[:, 1:, None])
        return (logprobs[:, -expected.shape[1] :, 0] - expected).abs().median()

    unrounded = typical_error(model := load_reference(checkpoint))
    engine_rounding.install((), model, checkpoint)
    assert typical_error(model) < unrounded / 10


@pytest.mark.parametrize("name", ROUNDED)
def test_a_run_that_obeys_the_checkpoint_passes_and_a_wrong_scale_still_fails(name, tmp_path, command):
    folder = copy_of(name, tmp_path)
    assert status_of(command, folder, folder / "rounded.jsonl", dtype="bfloat16") == 0
    edit_tensors(folder, lambda tensors: tensors["model.layers.0.mlp.down_proj.weight_scale"].mul_(2))
    assert status_of(command, folder, folder / "rounded.jsonl") == 1


def test_float32_and_nothing_keep_the_tight_limits_unless_the_rounding_is_stated(tmp_path, command):
    folder = copy_of("ct-fp8-tensor", tmp_path)
    status, output = command("check", "--model", folder, "--recorded", recording := folder / "rounded.jsonl")
    assert status == 1
    assert "declares rounded activations and cache" in output
    assert status_of(command, folder, recording, engine_rounds=BOTH) == 0
    assert status_of(command, folder, recording, engine_rounds=["nothing"], dtype="bfloat16") == 1
    assert status_of(command, folder, recording, engine_rounds=["weights"]) == 2


def test_an_fp8_cache_on_plain_weights_counts_as_noise_if_stated_and_hides_no_fault(tmp_path, command, monkeypatch):
    folder = decoded(Checkpoint(copy_of("ct-w4a16", tmp_path))).folder
    model, update = load_reference(Checkpoint(folder), torch.bfloat16), transformers.DynamicCache.update

    def recorded(keys_scale):
        def rounded(cache, keys, values, *more, **named):
            states = (each.to(torch.float8_e4m3fn).bfloat16() for each in (keys * keys_scale, values))
            return update(cache, *states, *more, **named)

        with monkeypatch.context() as patched:
            patched.setattr(transformers.DynamicCache, "update", rounded)
            record(model, tmp_path / "run.jsonl")
        return tmp_path / "run.jsonl"

    def share_of_limit(**changes):
        output = command("check", "--model", folder, "--recorded", edit_recording(recorded(1), **changes))[1]
        return int(re.search(r"pass: (\d+)% of the limit", output)[1])

    # Left unstated, this cache just fits in the room that a noisier accelerator is given.
    assert share_of_limit() > 2 * share_of_limit(engine_rounds=["cache"])
    assert status_of(command, folder, recorded(0.75), engine_rounds=["cache"]) == 1


@pytest.mark.parametrize("by_layer", [False, pytest.param(True, marks=pytest.mark.nightly)])
@pytest.mark.parametrize("name", ["block-fp8", "mxfp4", "awq", "ct-llama4-experts"])
def test_experts_and_any_kind_of_attention_are_rounded(name, by_layer, tmp_path, monkeypatch):
    """No product of the experts has another layer's width, so the widths show that they were reached."""
    checkpoint, seen, call = Checkpoint(copy_of(name, tmp_path)), [], Rounding.__call__
    monkeypatch.setattr(Rounding, "__call__", lambda self, x: seen.append(x.shape) or call(self, x))
    engine_rounding.install(BOTH, model := load_reference(checkpoint, by_layer=by_layer), checkpoint)
    model(torch.arange(3, 30)[None], use_cache=False)
    inner = getattr(model.config, "moe_intermediate_size", model.config.intermediate_size)
    assert any(shape[-1] == inner and shape[:2] != (1, 27) for shape in seen)
    assert sum(len(shape) == 4 for shape in seen) >= 2 * model.config.num_hidden_layers


def test_plain_weights_are_rounded_with_their_activations(tmp_path):
    config = transformers.GPT2Config(n_embd=32, n_layer=1, n_head=2, vocab_size=64)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    engine_rounding.install(("activations",), model := load_reference(Checkpoint(tmp_path)), Checkpoint(tmp_path))
    linear, x = model.transformer.h[0].mlp.c_fc, torch.randn(5, 32)
    torch.testing.assert_close(linear(x), Rounding()(x) @ Rounding()(linear.weight) + linear.bias)


@pytest.mark.parametrize(
    ("name", "declared"),
    [("modelopt-fp8", BOTH), ("block-fp8", BOTH[:1]), ("ct-w4a16", ()), ("gptq", ()), ("mxfp4", ())],
)
def test_what_each_format_declares(name, declared, tmp_path):
    assert declared_rounding(Checkpoint(copy_of(name, tmp_path))) == declared


def chosen_by(*words):
    parser = argparse.ArgumentParser()
    for flag, settings in ENGINE_FLAGS.items():
        parser.add_argument(flag.replace("_", "-"), **settings)
    return read_engine(parser.parse_args(words))


@pytest.mark.parametrize(
    ("stated", "dtype", "precision"),
    [
        ("cache, activations", "bfloat16", "bfloat16+activations+cache"),
        ("cache", "float32", "bfloat16+cache"),
        ("activations", "float16", "float16+activations"),
        ("nothing", "bfloat16", "bfloat16+nothing"),
        ("nothing", "float32", "float32"),
    ],
)
def test_the_flag_names_a_precision_and_is_spelt_out_again(stated, dtype, precision):
    engine = chosen_by("--engine", "transformers", "--engine-rounds", stated)
    assert chosen_by(*engine_words(engine)) == engine
    assert RunOptions(dtype=dtype, engine_rounds=engine.rounds).precision == precision
    assert precision in PRECISIONS


@pytest.mark.parametrize(
    ("engine", "stated", "named"),
    [
        ("gaudi-models", "cache", "is for another"),
        ("transformers", "kv", "not 'kv'"),
        ("transformers", "cache,nothing", "or else"),
    ],
)
def test_the_flag_is_refused_where_it_means_nothing(engine, stated, named):
    with pytest.raises(OptionError, match=named):
        chosen_by("--engine", engine, "--engine-rounds", stated)
