"""Our own models on the checkpoints that each format's library wrote."""

import json
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file, save_file

from gaudi_models.base.options import RunOptions
from gaudi_models.base.request import Request
from gaudi_models.engines.native.engine import NativeEngine
from gaudi_models.engines.workers.jobs import Setup
from gaudi_models.errors import CheckpointError
from gaudi_models.runtime.backends.floats import Fp8Weight
from gaudi_models.runtime.backends.fp8 import FP8
from gaudi_models.runtime.backends.packed import Codes
from gaudi_models.runtime.quant.base import held_tensors
from gaudi_models.suite import session
from gaudi_models.suite.cases.case import Case
from gaudi_models.suite.results import Outcome, Status
from gaudi_models.suite.samples.gptq import Packing, packed
from gaudi_models.suite.samples.specs import custom_spec
from gaudi_models.suite.samples.tiny import build_tiny
from tests.formats.files import NAMES, copy_of, edit_declaration, edit_tensors
from tests.helpers import PROMPTS, edit_json, load_engine, transformers_tokens

OURS = [name for name in NAMES if "llama4" not in name]
LINEAR = "model.layers.0.self_attn.q_proj"
NIGHTLY = pytest.mark.nightly


def largest_error(setup: Setup) -> float:
    """Returns how far a rank's log-probabilities are from those that the format's library gave."""
    engine, worst = NativeEngine.open(setup), 0.0
    for row in map(json.loads, (engine.checkpoint.folder / "float32.jsonl").read_text().splitlines()):
        [found] = engine.generate(Request([row["prompt_token_ids"]], len(row["token_ids"])))
        assert found.token_ids == row["token_ids"]
        for ours, theirs in zip(found.top_logprobs, row["top_logprobs"], strict=True):
            worst = max(worst, *(abs(value - theirs[str(token)]) for token, value in list(ours.items())[:2]))
    return worst


def errors_on(suite, folder, ranks, **options):
    options = RunOptions(**options)
    pool = suite.workers.pool(ranks, options.device, options.hpu_mode)
    return pool.call(largest_error, Setup(str(folder), options), seconds=300)


def on_ranks(name, ranks):
    is_quick = ranks == 1 or (ranks == 2 and name in ("awq", "block-fp8", "ct-w4a16-act-order", "mxfp4"))
    return pytest.param(name, ranks, marks=() if is_quick else NIGHTLY)


@pytest.mark.parametrize(("name", "ranks"), [on_ranks(name, ranks) for ranks in (1, 2) for name in OURS])
def test_each_format_gives_its_librarys_numbers(suite, name, ranks, tmp_path):
    assert max(errors_on(suite, copy_of(name, tmp_path), ranks)) < 2e-4


@pytest.mark.parametrize("name", OURS)
def test_and_so_it_does_on_an_emulated_gaudi_2(suite, name, tmp_path):
    card = {"device": "hpu-emulated", "emulated_card": "gaudi2", "hpu_mode": "lazy", "graphs": True}
    assert max(errors_on(suite, copy_of(name, tmp_path), 1, **card)) < 2e-4


@NIGHTLY
@pytest.mark.parametrize("name", OURS)
def test_each_format_passes_the_gate_in_bf16_and_on_the_fast_paths(suite, name, tmp_path):
    case = Case(custom_spec(str(copy_of(name, tmp_path))))
    cases = [
        replace(case, world_size=2),
        replace(case, fast_path="graphs", hpu_mode="lazy", emulated_card="gaudi2"),
        replace(case, fast_path="compile", hpu_mode="eager", emulated_card="gaudi3"),
        *([replace(case, fast_path="decode_graphs")] if name in ("block-fp8", "mxfp4") else []),
    ]
    for each in cases:
        assert (outcome := suite.check(each)).status is Status.PASS, (each.id, outcome.summary, outcome.details)


def test_our_engines_limits_do_not_allow_for_rounding_that_it_never_does(suite, tmp_path):
    folder = copy_of("ct-fp8-dynamic", tmp_path)
    with patch.object(session, "outputs_gate", return_value=Outcome(Status.PASS, "")) as gate:
        suite.check(Case(custom_spec(str(folder))))
    assert gate.call_args.args[0].options.precision == "bfloat16+nothing"


def test_only_blocks_that_pass_240_are_halved_for_a_gaudi_2():
    values = torch.tensor([[448.0, -256, 2**-9, 240], [1, 3 * 2**-9, -240, 2**-9]])
    codes = Codes(values.to(FP8).view(torch.uint8).T, None, torch.full((2, 2), 0.5), 8)
    weight = Fp8Weight.of(codes, 240, torch.device("cpu"))
    assert weight.scales.tolist() == [[1, 0.5], [0.5, 0.5]]
    assert weight.values.float().abs().max() == 240
    assert weight.dequantized(torch.Tensor.float).equal(values / 2)


def test_a_router_and_single_experts_may_be_packed_among_plain_ones(make_tiny):
    folder = make_tiny("qwen3_moe", num_experts=8, moe_intermediate_size=48)
    tensors = load_file(folder / "model.safetensors")
    for name in ("gate", "experts.0.up_proj", "experts.3.down_proj", "experts.3.gate_proj"):
        linear = f"model.layers.1.mlp.{name}"
        tensors |= packed(linear, tensors.pop(f"{linear}.weight").float(), Packing(symmetric=True))
    save_file(tensors, folder / "model.safetensors")
    edit_json(
        folder / "config.json", quantization_config={"quant_method": "intel/auto-round", "backend": "gptq:exllamav2"}
    )
    generator = load_engine(folder).generator
    assert generator.generate(Request(PROMPTS, 12)).token_ids == transformers_tokens(folder, PROMPTS, 12)


def in_fp8(name, weight, block):
    rows, columns = block or (1, weight.shape[1])
    sizes = weight.view(len(weight) // rows, rows, -1, columns).abs().amax((1, 3), keepdim=True).float() / 448
    codes = (weight.view(len(sizes), rows, -1, columns) / sizes).to(FP8).view(weight.shape)
    return {f"{name}.weight": codes, f"{name}.weight_scale": sizes.squeeze((1, 3))}


def test_stacked_experts_and_fused_weights_may_be_in_fp8(make_tiny):
    for folder in (make_tiny("phi3"), make_tiny("qwen3_moe")):
        tensors = load_file(folder / "model.safetensors")
        for name in [name.removesuffix(".weight") for name in tensors if name.endswith("_proj.weight")]:
            tensors |= in_fp8(name, tensors[f"{name}.weight"], (4, 4))
        experts = "model.layers.1.mlp.experts"
        for part, ending in (("weight", ""), ("weight_scale", "_scale_inv")) if "moe" in folder.name else ():
            gate, up, down = (
                torch.stack([tensors.pop(f"{experts}.{expert}.{each}_proj.{part}") for expert in range(6)])
                for each in ("gate", "up", "down")
            )
            tensors |= {
                f"{experts}.gate_up_proj{ending}": torch.cat([gate, up], 1),
                f"{experts}.down_proj{ending}": down,
            }
        save_file(tensors, folder / "model.safetensors")
        edit_json(folder / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [4, 4]})
        generator = load_engine(folder).generator
        assert generator.generate(Request(PROMPTS, 8)).token_ids == transformers_tokens(folder, PROMPTS, 8)


def changed(part, change):
    return lambda folder: edit_tensors(
        folder, lambda all: all.update({f"{LINEAR}.{part}": change(all[f"{LINEAR}.{part}"])})
    )


def without(part):
    return lambda folder: edit_tensors(folder, lambda tensors: tensors.pop(f"{LINEAR}.{part}"))


@pytest.mark.parametrize(
    ("name", "edit", "named"),
    [
        ("ct-fp8-dynamic", without("weight_scale"), "q_proj holds codes, and has no weight_scale"),
        ("ct-fp8-dynamic", changed("weight_scale", lambda scales: scales[1:]), "do not fit a weight"),
        ("ct-fp8-dynamic", changed("weight", lambda codes: (codes.float() * torch.nan).to(FP8)), "holds NaN"),
        ("ct-fp8-dynamic", changed("weight", lambda codes: codes.float().to(torch.float8_e5m2)), "only E4M3.*--engine"),
        ("ct-fp8-dynamic", changed("weight", lambda codes: codes.bfloat16()), "no place .*weight_scale"),
        ("ct-w4a16", changed("weight_packed", lambda words: words[:, 1:]), "packed with the config's num_bits"),
        ("ct-w4a16-asymmetric", without("weight_zero_point"), "weight_zero_point is missing"),
        ("ct-w4a16-act-order", without("weight_g_idx"), "weight_g_idx is missing"),
        ("awq", changed("scales", lambda scales: scales[1:]), "not packed as AWQ"),
        ("awq", lambda folder: edit_declaration(folder, version="gemv"), "gemv.*own models cannot run it"),
        ("awq", lambda folder: edit_declaration(folder, quant_method="fp8"), "is not how fp8 stores a weight"),
    ],
)
def test_a_broken_checkpoint_is_named(name, edit, named, tmp_path):
    edit(folder := copy_of(name, tmp_path))
    with pytest.raises(CheckpointError, match=named):
        load_engine(folder)


def _codes(*shape, dtype=torch.int32):
    return torch.zeros(shape, dtype=dtype)


def _scales(*shape):
    return torch.ones(shape, dtype=torch.bfloat16)


def _group(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": weights}}}


# By format: its declaration, and its tensors for a weight of [o, i].
SHAPES = {
    "compressed-tensors FP8": (
        _group(type="float"),
        lambda o, i: {"weight": _codes(o, i, dtype=FP8), "weight_scale": _scales(o, 1)},
    ),
    "compressed-tensors W4A16": (
        _group(num_bits=4, group_size=128),
        lambda o, i: {
            **{"weight_packed": _codes(o, i // 8), "weight_scale": _scales(o, i // 128)},
            "weight_shape": torch.tensor([o, i]),
        },
    ),
    "block FP8": (
        {"quant_method": "fp8", "weight_block_size": [128, 128]},
        lambda o, i: {"weight": _codes(o, i, dtype=FP8), "weight_scale_inv": torch.ones(o // 128, i // 128)},
    ),
    "ModelOpt FP8": (
        {"quant_method": "modelopt", "quant_algo": "FP8"},
        lambda o, i: {"weight": _codes(o, i, dtype=FP8), "weight_scale": torch.ones(())},
    ),
    "AWQ": (
        {"quant_method": "awq"},
        lambda o, i: {"qweight": _codes(i, o // 8), "qzeros": _codes(i // 128, o // 8), "scales": _scales(i // 128, o)},
    ),
    "auto-round GPTQ": (
        {"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq", "group_size": 128},
        lambda o, i: {"qweight": _codes(i // 8, o), "qzeros": _codes(i // 128, o // 8), "scales": _scales(i // 128, o)},
    ),
    "MXFP4": ({"quant_method": "mxfp4"}, None),
}


@pytest.mark.parametrize("name", SHAPES)
def test_a_loaded_model_takes_at_most_a_fifth_more_than_its_files(name, tmp_path):
    declared, tensors_of = SHAPES[name]
    sizes = {"hidden_size": 512, "intermediate_size": 512, "head_dim": 64, "num_hidden_layers": 1}
    build_tiny("mistral" if tensors_of else "gpt_oss", tmp_path, **sizes)
    tensors = load_file(tmp_path / "model.safetensors")
    for stored, weight in list(tensors.items()):
        if tensors_of and stored.endswith("_proj.weight"):
            parts = tensors_of(*tensors.pop(stored).shape).items()
            tensors |= {stored.removesuffix("weight") + part: each for part, each in parts}
        elif stored.endswith("_proj"):
            shape = len(weight), weight.shape[2], tensors.pop(stored).shape[1] // 32
            tensors[f"{stored}_blocks"] = _codes(*shape, 16, dtype=torch.uint8)
            tensors[f"{stored}_scales"] = _codes(*shape, dtype=torch.uint8)
    save_file(tensors, tmp_path / "model.safetensors")
    edit_json(tmp_path / "config.json", quantization_config=declared)
    held = sum(each.nbytes for each in held_tensors(load_engine(tmp_path, dtype="bfloat16").model).values())
    print(f"{name}: {(ratio := held / (tmp_path / 'model.safetensors').stat().st_size):.3f} of its files")
    assert 0.95 < ratio <= 1.2
