import io
import json
import random
import shutil
from dataclasses import replace

import pytest
import sentencepiece
import torch
from safetensors.torch import load_file, save_file

from gaudi_models.base.options import RunOptions
from gaudi_models.base.request import Request
from gaudi_models.errors import CheckpointError
from gaudi_models.runtime.backends.cpu.backend import CpuBackend
from gaudi_models.runtime.backends.int4 import Int4Weight
from gaudi_models.runtime.backends.packed import Codes
from gaudi_models.runtime.layers.basic import Linear
from gaudi_models.runtime.models.checkpoint import DecoderCheckpoint
from gaudi_models.runtime.parallel.plan import Share
from gaudi_models.runtime.quant.base import held_tensors
from gaudi_models.runtime.quant.packed import PackedPass
from gaudi_models.runtime.weights import WeightReader
from gaudi_models.suite.cases.workloads import prompt_text
from gaudi_models.suite.reference.formats.gptq import dequantized
from gaudi_models.suite.samples.gptq import Packing, build_tiny_gptq, packed
from gaudi_models.suite.samples.specs import TINY, TINY_GPTQ
from gaudi_models.suite.samples.weights import draw, save_json
from tests.helpers import PROMPTS, edit_json, load_engine, transformers_tokens

NAME = "model.layers.0.mlp.down_proj"


def one_layer(folder, tensors, settings):
    save_json(folder / "config.json", TINY["llama"].checkpoint().settings | {"quantization_config": settings})
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    return DecoderCheckpoint(folder)


def as_loaded(checkpoint, inputs, outputs, share=None):
    """The weight [out, in] that the engine multiplies by."""
    backend, linear = CpuBackend(RunOptions()), Linear(inputs, outputs)
    reader = WeightReader(checkpoint, {linear.weight: share} if share else {})
    loaded = PackedPass(reader, backend).replace(NAME, linear)
    return loaded(torch.eye(len(share.indices) if share and share.dim else inputs), backend).T


@pytest.mark.parametrize("act_order", [False, True])
@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("bits", [4, 8])
def test_engine_and_reference_read_what_auto_round_packs(tmp_path, bits, version, act_order):
    pytest.importorskip("auto_round", reason="auto-round comes with the dev extra")
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    generator = torch.Generator().manual_seed(bits)
    scales = (torch.rand(64, 4, generator=generator) / 8 + 0.01).half().float()
    zeros = torch.randint(2 - version, 2**bits, (64, 4), generator=generator)  # its version 1 cannot store a 0
    codes = torch.randint(2**bits, (64, 128), generator=generator)
    linear = torch.nn.Linear(128, 64, bias=False).requires_grad_(False)
    linear.weight.copy_((codes - zeros.repeat_interleave(32, 1)) * scales.repeat_interleave(32, 1))
    theirs = (qlinear_torch_zp if version == 1 else qlinear_torch).QuantLinear(bits, 32, 128, 64, False, g_idx=True)
    theirs.device = "cpu"
    theirs.pack(linear, scales, zeros, None, "cpu")
    expected = linear.weight
    if act_order:  # it packs none, but its own forward reads g_idx
        theirs.g_idx = torch.randperm(128, generator=generator).int() // 32
        theirs.scales = theirs.scales.float()
        expected = theirs(torch.eye(128)).T
        assert not expected.allclose(linear.weight)
    tensors = {f"{NAME}.{part}": getattr(theirs, part) for part in ("qweight", "qzeros", "scales", "g_idx")}
    checkpoint = one_layer(tmp_path, tensors, Packing(bits, version=version).settings())
    torch.testing.assert_close(dequantized(checkpoint, NAME), expected)
    torch.testing.assert_close(as_loaded(checkpoint, 128, 64), expected)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(
    "signed",
    [{"meta": {"quantizer": ["optimum:1.24.0", "gptqmodel:2.2.0"]}}, {"meta": {"quantizer": "gptqmodel:0.9.9"}}, {}],
)
def test_a_zero_point_of_0_is_read_as_its_packer_wrote_it(tmp_path, bits, signed):
    """GPTQModel subtracts from whole words, so a 0 borrows from its neighbour. Others subtract from each field."""
    top, generator = 2**bits - 1, torch.Generator().manual_seed(0)
    zeros = torch.tensor([0, 0, 1, 2, top])[torch.randint(5, (4, 64), generator=generator)]

    def words(values):
        return (values.unflatten(1, (-1, 32 // bits)) << torch.arange(0, 32, bits)).sum(2)

    stored = words(zeros) - words(torch.ones_like(zeros)) if signed else words((zeros - 1) & top)
    parts = {"qweight": torch.zeros(4 * bits, 64).int(), "qzeros": stored.int(), "scales": torch.ones(4, 64)}
    tensors = {f"{NAME}.{part}": each for part, each in parts.items()}
    checkpoint = one_layer(tmp_path, tensors, Packing(bits).settings() | signed)
    expected = -zeros.repeat_interleave(32, 0).T.float()
    torch.testing.assert_close(dequantized(checkpoint, NAME), expected)
    torch.testing.assert_close(as_loaded(checkpoint, 128, 64), expected)
    torch.testing.assert_close(as_loaded(checkpoint, 128, 64, Share(0, range(13, 50))), expected[13:50])


@pytest.mark.nightly
@pytest.mark.parametrize("symmetric", [True, False])
def test_a_whole_checkpoint_from_auto_round_passes_and_is_near_its_source(make_tiny, tmp_path, command, symmetric):
    from auto_round import AutoRound

    source = make_tiny("mistral", intermediate_size=160)
    packer = AutoRound(
        str(source), bits=4, group_size=32, sym=symmetric, iters=0, disable_opt_rtn=True, device_map="cpu"
    )
    packer.quantize_and_save(str(tmp_path / "packed"), format="auto_gptq")
    checkpoint = DecoderCheckpoint(next((tmp_path / "packed").rglob("config.json")).parent)
    original = DecoderCheckpoint(source).read(f"{NAME}.weight").float()
    assert (dequantized(checkpoint, NAME) - original).norm() < 0.12 * original.norm()
    words = ["--model", checkpoint.folder, "--device", "cpu", "--bf16", "--use_kv_cache", "--world_size", 2]
    status, output = command("triage", "--replay", "--", *words, "--batch_size", 3, "--max_new_tokens", 32)
    assert status == 0, output


@pytest.mark.parametrize("seed", range(24))
def test_any_share_of_any_packing_is_that_part_of_the_weight(tmp_path, seed):
    pick = random.Random(seed)
    inputs, outputs, coin = 8 * pick.randint(2, 40), 8 * pick.randint(1, 12), [False, True]
    packing = Packing(
        pick.choice([4, 8]), pick.choice([-1, 16, 32, 128]), pick.choice(coin), pick.choice(coin), pick.choice([1, 2])
    )
    weight = draw(f"weight {seed}", outputs, inputs)
    weight[0] = weight[0].abs()  # a zero-point of 0
    checkpoint = one_layer(tmp_path, packed(NAME, weight, packing), packing.settings())
    whole = dequantized(checkpoint, NAME)
    assert (whole - weight).abs().max() <= 2 * weight.abs().max() / (2**packing.bits - 1)
    dim = seed % 2
    start, stop = sorted(pick.sample(range(whole.shape[dim] + 1), 2))
    found = as_loaded(checkpoint, inputs, outputs, Share(dim, range(start, stop)))
    torch.testing.assert_close(found, whole.narrow(dim, start, stop - start))


@pytest.mark.parametrize(("outputs", "block"), [(24, 32), (200, 128)])
def test_the_int4_kernel_and_its_dequantising_both_equal_the_plain_one(outputs, block):
    generator = torch.Generator().manual_seed(0)
    codes, zeros = (
        torch.randint(16, (n, outputs), generator=generator, dtype=torch.uint8) for n in (256, 256 // block)
    )
    scales = (torch.rand(zeros.shape, generator=generator) + 0.5).bfloat16().float()
    backend, x = CpuBackend(RunOptions(dtype="bfloat16")), draw("x", 5, 256).bfloat16()
    weight = backend.pack(Codes(codes, zeros, scales, 4))
    assert isinstance(weight, Int4Weight)
    expected = x.float() @ ((codes.float() - zeros.repeat_interleave(block, 0)) * scales.repeat_interleave(block, 0))
    for most_rows in (5, 4):
        found = backend.packed_linear(x, replace(weight, most_rows=most_rows))[:, :outputs]
        assert (found - expected).norm() < 0.005 * expected.norm()


@pytest.mark.parametrize("version", [1, 2])
def test_an_old_checkpoint_says_what_was_inferred(tmp_path, command, version):
    (folder := tmp_path / "old").mkdir()
    build_tiny_gptq("llama", folder, Packing(symmetric=True, act_order=True, version=version, declared_in=""))
    for path in folder.glob("tokenizer*"):
        path.unlink()
    model = io.BytesIO()
    sentences = iter(prompt_text(0).split(". "))
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=sentences, model_writer=model, vocab_size=200, model_type="bpe", minloglevel=2
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    edit_json(folder / "config.json", pad_token_id=-1)
    words = "--device cpu --dtype float16 --warmup 0 --n_iterations 1 --max_new_tokens 2".split()
    status, output = command("generate", "--model", folder, *words, "--prompt", "The keeper climbed")
    assert status == 0, output
    assert f"GPTQ, 4 bits, group size 32, act-order, format v{version} (inferred" in output
    assert "output 1: ('The keeper climbed" in output
    assert load_engine(folder).generator.generate(Request(PROMPTS, 8)).token_ids == transformers_tokens(
        folder, PROMPTS, 8
    )


def _changed(part, change):
    def edit(folder):
        tensors = load_file(folder / "model.safetensors")
        save_file(
            tensors | {f"{NAME}.{part}": change(tensors.get(f"{NAME}.{part}")).contiguous()},
            folder / "model.safetensors",
        )

    return edit


def _declared(**changes):
    def edit(folder):
        settings = json.loads((folder / "config.json").read_text())["quantization_config"]
        edit_json(folder / "config.json", quantization_config=settings | changes)

    return edit


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (_declared(checkpoint_format="gptq"), "has the zeros of v2"),
        (_declared(checkpoint_format="marlin"), "checkpoint_format = 'marlin'"),
        (_declared(quant_method="hqq"), "quant_method = 'hqq'"),
        (_changed("g_idx", lambda groups: groups + 1), "g_idx must give"),
        (_changed("qzeros", lambda zeros: zeros[:, :9]), "has 3 bits"),
        (_changed("scales", lambda scales: scales.T), "not packed as GPTQ packs"),
        (_changed("qweight", lambda words: words.float()), "packs into int32"),
        (_changed("bias", lambda _: torch.ones(96)), "no place .*bias"),
        (
            lambda folder: (folder / "model.safetensors").rename(
                shutil.copy(folder / "model.safetensors", folder / "a.safetensors").with_name("b.safetensors")
            ),
            "keep one",
        ),
    ],
)
def test_a_broken_checkpoint_is_named(tmp_path, edit, named):
    build_tiny_gptq("mistral", tmp_path, Packing(symmetric=True, version=2))
    edit(tmp_path)
    with pytest.raises(CheckpointError, match=named):
        load_engine(tmp_path)


def test_a_bias_of_zeros_from_an_old_packer_changes_nothing(tmp_path):
    shutil.copytree(TINY_GPTQ["gemma"].checkpoint().folder, tmp_path, dirs_exist_ok=True)
    _changed("bias", lambda _: torch.zeros(96))(tmp_path)
    assert load_engine(tmp_path).model.layers[0].mlp.down_proj.bias is None


@pytest.mark.nightly
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_13b_llama_takes_no_more_than_7_5_gb(tmp_path, dtype):
    """One of its 40 equal layers is loaded, with act-order, and counted 40 times."""
    hidden, inner, vocabulary = 5120, 13824, 32000
    shapes = dict.fromkeys((f"self_attn.{each}_proj" for each in "qkvo"), (hidden, hidden))
    shapes |= {"mlp.gate_proj": (hidden, inner), "mlp.up_proj": (hidden, inner), "mlp.down_proj": (inner, hidden)}
    tensors = {name: torch.zeros(vocabulary, hidden).half() for name in ("model.embed_tokens.weight", "lm_head.weight")}
    for name in ("norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"):
        tensors[f"model.{name}.weight"] = torch.ones(hidden)
    for name, (inputs, outputs) in shapes.items():
        parts = {
            "qweight": torch.zeros(inputs // 8, outputs, dtype=torch.int32),
            "qzeros": torch.zeros(inputs // 128, outputs // 8, dtype=torch.int32),
            "scales": torch.ones(inputs // 128, outputs),
            "g_idx": torch.randperm(inputs).int() // 128,
        }
        tensors |= {f"model.layers.0.{name}.{part}": tensor for part, tensor in parts.items()}
    save_file(tensors, tmp_path / "llama-13b-4bit-128g.safetensors")
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "vocab_size": vocabulary, "num_attention_heads": 40}
    save_json(tmp_path / "config.json", sizes | {"model_type": "llama", "num_hidden_layers": 1})
    model = load_engine(tmp_path, dtype=dtype).model
    whole, layer = (sum(each.nbytes for each in held_tensors(part).values()) for part in (model, model.layers[0]))
    print(f"{(whole + 39 * layer) / 1e9:.2f} GB")
    assert 7e9 < whole + 39 * layer <= 7.5e9
