import json
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file

from gaudi_models.inputs.checkpoint import Checkpoint
from gaudi_models.inputs.quantization import quantization_of
from gaudi_models.suite.reference.formats import compressed, decoded
from gaudi_models.suite.reference.formats.folder import release
from gaudi_models.suite.samples.gptq import Packing, packed
from gaudi_models.suite.samples.specs import TINY
from tests.formats.files import NAMES, copy_of, edit_declaration, edit_tensors
from tests.helpers import edit_json

LINEAR = "model.layers.0.mlp.down_proj"


def weights_of(folder):
    plain = decoded(Checkpoint(folder))
    return {name: each.clone() for path in plain.folder.glob("*.safetensors") for name, each in load_file(path).items()}


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def double_one_scale(tensors):
    scales = tensors[min(name for name in tensors if re.search(r"(weight_scale(_inv)?|scales)$", name))].view(-1)
    scales[0] += 1 if scales.dtype == torch.uint8 else scales[0]  # MXFP4 stores the exponent.


@pytest.mark.parametrize("name", NAMES)
def test_the_librarys_own_run_passes_and_fails_with_one_wrong_scale(name, tmp_path, command):
    folder = copy_of(name, tmp_path)
    words = "check", "--model", folder, "--recorded", folder / "float32.jsonl"
    status, output = command(*words)
    if "llama4" in name and transformers.__version__.startswith("4.55"):
        assert status == 2, output  # That release gives each token another token's router scores.
        return
    assert status == 0, output
    edit_tensors(folder, double_one_scale)
    status, output = command(*words)
    assert status == 1, output


@pytest.mark.parametrize("name", [name for name in NAMES if name.startswith("ct-")])
def test_compressed_tensors_decode_alike_with_their_library_and_without(name, tmp_path, monkeypatch):
    pytest.importorskip("compressed_tensors", reason="compressed-tensors comes with the dev extra")
    folder = copy_of(name, tmp_path)
    expected = weights_of(folder)
    release()
    monkeypatch.setattr(compressed, "_has_library", lambda: False)
    assert_same(weights_of(folder), expected)


def in_a_side_file(file, **changes):
    def move(folder):
        declared = json.loads((folder / "config.json").read_text())["quantization_config"]
        edit_json(folder / "config.json", drop=["quantization_config"])
        if changes:
            (folder / file).write_text(json.dumps({"group_size": declared["group_size"]} | changes))

    return move


def in_the_text_config(folder):
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({"model_type": "llava", "text_config": settings}))


@pytest.mark.parametrize(
    ("name", "move", "method"),
    [
        ("modelopt-fp8", in_a_side_file("hf_quant_config.json"), "modelopt"),
        ("gptq", in_a_side_file("quantize_config.json", bits=4, sym=False), "gptq"),
        ("awq", in_a_side_file("quant_config.json", w_bit=4, version="GEMM"), "awq"),
        ("awq", in_a_side_file(None), "awq"),
        ("mxfp4", in_a_side_file(None), "mxfp4"),
        ("ct-fp8-dynamic", in_a_side_file(None), "fp8"),
        ("ct-w4a16", in_the_text_config, "compressed-tensors"),
    ],
)
def test_a_format_is_found_wherever_it_is_declared(name, move, method, tmp_path):
    folder = copy_of(name, tmp_path)
    expected = weights_of(folder)
    move(folder)
    assert quantization_of(Checkpoint(folder)) == method
    assert bool(Checkpoint(folder).gptq) == (method == "gptq")
    assert_same(weights_of(folder), expected)
    assert quantization_of(decoded(Checkpoint(folder))) == ""


def test_a_plain_checkpoint_is_not_copied():
    checkpoint = TINY["llama"].files()
    assert decoded(checkpoint) is checkpoint


def test_short_last_blocks_follow_the_config_even_where_equal_blocks_would_fit(tmp_path):
    """DeepSeek's 576 rows are four blocks of 128 and one of 64."""
    folder, scales = copy_of("block-fp8", tmp_path), torch.tensor([[1.0, 2.0], [3.0, 4.0]])
    edit_declaration(folder, weight_block_size=[128, 128])
    ones = {"a.weight": torch.ones(192, 130).to(torch.float8_e4m3fn), "a.weight_scale_inv": scales}
    ones |= {"stack": ones["a.weight"].expand(2, -1, -1), "stack_scale_inv": torch.stack([scales, 2 * scales])}
    edit_tensors(folder, lambda tensors: tensors.clear() or tensors.update(ones))
    expected = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:192, :130]
    assert_same(weights_of(folder), {"a.weight": expected, "stack": torch.stack([expected, 2 * expected])})


def test_gpt2s_weights_are_turned_back_and_keep_a_bias_of_zeros(tmp_path):
    config = transformers.GPT2Config(n_embd=32, n_layer=1, n_head=2, vocab_size=64)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    name = "transformer.h.0.attn.c_proj"  # It is square, so no shape gives it away.
    original = Checkpoint(tmp_path).read(f"{name}.weight")
    edit_tensors(tmp_path, lambda tensors: tensors.update(packed(name, tensors.pop(f"{name}.weight").T, Packing(8))))
    edit_json(tmp_path / "config.json", quantization_config=Packing(8).settings())
    found = weights_of(tmp_path)
    assert (found[f"{name}.weight"] - original).norm() < 0.01 * original.norm()
    assert f"{name}.bias" in found


def test_an_old_packers_bias_of_zeros_goes(tmp_path):
    folder = copy_of("gptq", tmp_path)
    edit_tensors(folder, lambda tensors: tensors.update({f"{LINEAR}.bias": torch.zeros(32)}))
    assert f"{LINEAR}.bias" not in weights_of(folder)


def declared(**changes):
    return lambda folder: edit_declaration(folder, **changes)


def changed(part, change):
    name = f"{LINEAR}.{part}"
    return lambda folder: edit_tensors(folder, lambda tensors: tensors.update({name: change(tensors.get(name))}))


def without(part):
    return lambda folder: edit_tensors(folder, lambda tensors: tensors.pop(f"{LINEAR}.{part}"))


@pytest.mark.parametrize(
    ("name", "edit", "named"),
    [
        ("gptq", declared(quant_method="bitsandbytes"), "names the format 'bitsandbytes'"),
        ("gptq", declared(checkpoint_format="marlin"), "checkpoint_format = 'marlin'"),
        ("auto-round", declared(data_type="mx_fp"), "names the format 'auto-round'"),
        ("awq", declared(version="gemv"), "version = 'gemv'"),
        ("auto-round-awq", changed("scales", lambda scales: scales[:, :8]), "not packed as AWQ"),
        ("modelopt-fp8", declared(quant_algo="NVFP4"), "quant_algo = 'NVFP4'"),
        ("modelopt-fp8", changed("pre_quant_scale", lambda _: torch.ones(64)), "down_proj.pre_quant_scale"),
        ("modelopt-fp8", without("weight_scale"), "down_proj.weight (F8_E4M3)"),
        ("modelopt-fp8", changed("weight", lambda codes: codes.float()), "down_proj.weight_scale"),
        ("block-fp8", declared(weight_block_size=[128, 128]), "in blocks of [128, 128]"),
        ("block-fp8", changed("weight_scale_inv", lambda scales: scales.byte()), "only float scales"),
        ("ct-fp8-dynamic", declared(format="nvfp4-pack-quantized"), "format = 'nvfp4-pack-quantized'"),
        ("ct-fp8-dynamic", declared(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        ("ct-w4a16", declared(transform_config={"apply": [{"location": "input"}]}), "rotates activations"),
        ("ct-w4a16", changed("weight_packed", lambda words: words[:, :3]), "packed with the config's num_bits"),
        ("ct-w4a16", changed("weight", lambda _: torch.ones(32, 64)), "both plain and quantised"),
        ("ct-w4a16", in_a_side_file(None), "no quantization_config"),
        ("ct-w4a16-asymmetric", without("weight_zero_point"), "weight_zero_point is missing"),
        ("ct-w4a16-act-order", without("weight_g_idx"), "weight_g_idx is missing"),
        ("ct-w4a16-act-order", changed("weight_g_idx", lambda groups: groups // 2), "16 of 64 inputs in each group"),
    ],
)
def test_what_cannot_be_decoded_gets_no_verdict(name, edit, named, tmp_path, command):
    edit(folder := copy_of(name, tmp_path))
    status, output = command("check", "--model", folder, "--recorded", folder / "float32.jsonl")
    assert status == 2, output
    assert named in output
