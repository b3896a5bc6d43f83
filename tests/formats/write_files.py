"""Writes the files in written/ with each format's own library, and records that library's runs of them.

    python -m tests.formats.write_files [NAME ...]

written/README.md names the libraries. No code of gaudi_models takes part. The models are tiny, with random weights.
"""

import copy
import json
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

WRITTEN = Path(__file__).with_name("written")
SHARED = WRITTEN / "embeddings.safetensors"  # Most of the models have the same, which keeps the files small.
PLAIN_LAYER = "model.layers.1.self_attn.o_proj"
_SHAPE = {"vocab_size": 260, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 16}
_SHAPE |= {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 4096}
_SHAPE |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0, "tie_word_embeddings": False}
_OWN = {
    "deepseek_v3": {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "num_experts_per_tok": 2, "head_dim": 8}
    | {"moe_intermediate_size": 40, "first_k_dense_replace": 1, "q_lora_rank": 32, "kv_lora_rank": 32}
    | {"qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16},
    "gpt_oss": {
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "sliding_window": 16,
        "max_position_embeddings": 2**17,
    },
    "llama4_text": {"num_local_experts": 2, "intermediate_size": 48, "intermediate_size_mlp": 64, "moe_layers": [1]},
    "mixtral": {"num_local_experts": 3},
}
_PROMPTS = torch.randint(3, 259, (3, 24), generator=torch.Generator().manual_seed(1))


def tiny(family="llama"):
    shape = _SHAPE | _OWN.get(family, {})
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **shape))
    for name, weight in model.named_parameters():
        if weight.dim() > 1:
            draws = torch.Generator().manual_seed(int.from_bytes(name.encode(), "big") % 1_000_003)
            gain = 8 if "embed" in name else 2.5 if "lm_head" in name else 1.2
            weight.copy_((torch.randn(weight.shape, generator=draws) * gain / weight.shape[-1] ** 0.5).bfloat16())
    return model.eval()


def record(model, path, **fields):
    """Greedy rows, in the model's own dtype."""
    text, tops = _PROMPTS, []
    for _ in range(16):
        tops.append(model(text, use_cache=True).logits[:, -1].float().log_softmax(-1).topk(5))
        text = torch.cat([text, tops[-1].indices[:, :1]], 1)
    with path.open("w") as file:
        for row, tokens in enumerate(text.tolist()):
            steps = [zip(top.indices[row].tolist(), top.values[row].tolist(), strict=True) for top in tops]
            values = {"prompt_token_ids": tokens[:-16], "token_ids": tokens[-16:], "max_new_tokens": 16}
            values |= {"top_logprobs": [{token: round(value, 5) for token, value in step} for step in steps]}
            values |= {"finish_reason": "length", "stop_token_ids": [], "dtype": str(model.dtype).split(".")[1]}
            print(json.dumps(values | fields, separators=(",", ":")), file=file)


def keep(source, folder):
    """Keeps the settings and the tensors, less those of SHARED."""
    for name in ("config.json", "hf_quant_config.json", "quantize_config.json"):
        if (source / name).exists():
            shutil.copy(source / name, folder)
    tensors = {name: each for path in source.glob("*.safetensors") for name, each in load_file(path).items()}
    if "model.embed_tokens.weight" in tensors:
        own = {name: tensors.pop(name).bfloat16() for name in ("model.embed_tokens.weight", "lm_head.weight")}
        if not SHARED.exists():
            save_file(own, SHARED)
        assert all(own[name].equal(each) for name, each in load_file(SHARED).items())
    for name, each in tensors.items():
        if each.dtype == torch.float32 and each.bfloat16().float().equal(each):
            tensors[name] = each.bfloat16()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def compressed_tensors(preset, scratch, folder, cache=False, **changes):
    import compressed_tensors.quantization as library
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams

    scheme = library.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = library.QuantizationArgs(**scheme.weights.model_dump() | changes)
    kv = library.QuantizationArgs(num_bits=8, type="float") if cache else None
    config = library.QuantizationConfig(
        config_groups={"group_0": scheme}, ignore=["lm_head", PLAIN_LAYER], kv_cache_scheme=kv
    )
    model, inputs = tiny(), {}
    hooks = [each.register_forward_pre_hook(inputs.__setitem__) for each in model.modules()]
    states = model(_PROMPTS, use_cache=True).past_key_values
    for hook in hooks:
        hook.remove()
    rounded = copy.deepcopy(model)
    library.apply_quantization_config(model, config)

    def calibrate(module, name, groups, args):
        scale, zero = calculate_qparams(groups.amin(-1), groups.amax(-1), args)
        for part, value in (("scale", scale.bfloat16()), ("zero_point", zero)):
            if (held := getattr(module, f"{name}_{part}", None)) is not None:
                held.copy_(value.reshape(held.shape))

    for name, module in model.named_modules():
        if hasattr(module, "k_scale"):
            layer = states.layers[module.layer_idx]
            calibrate(module, "k", layer.keys.reshape(1, -1), kv)
            calibrate(module, "v", layer.values.reshape(1, -1), kv)
        if not hasattr(module, "weight_scale"):
            continue
        if hasattr(module, "input_scale"):
            calibrate(module, "input", inputs[module][0].reshape(1, -1), scheme.input_activations)
        weight, more = module.weight, {}
        if hasattr(module, "weight_g_idx"):
            order = torch.randperm(weight.shape[1])
            module.weight_g_idx[order] = (torch.arange(len(order)) // scheme.weights.group_size).int()
            weight, more = weight[:, order], {"g_idx": module.weight_g_idx}
        if scheme.weights.strategy == "block":
            weight = blocks_of(weight, scheme.weights.block_structure)
        calibrate(module, "weight", weight.reshape(*module.weight_scale.shape, -1), scheme.weights)
        zero = getattr(module, "weight_zero_point", None)
        fake = library.fake_quantize(module.weight, module.weight_scale, zero, scheme.weights, **more)
        rounded.get_submodule(name).weight.copy_(fake)
    record(rounded, folder / "float32.jsonl")
    if scheme.input_activations:
        for module in model.modules():
            if hasattr(module, "quantization_status"):
                module.quantization_status = library.QuantizationStatus.FROZEN
        record(model, folder / "rounded.jsonl")
    layout = None if scheme.input_activations else "pack-quantized"
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format=layout)
    compressor.compress_model(model)
    model.save_pretrained(scratch)
    compressor.update_config(str(scratch))


def blocks_of(weight, sizes):
    padded = torch.nn.functional.pad(weight, (0, -weight.shape[1] % sizes[1], 0, -weight.shape[0] % sizes[0]))
    return padded.unflatten(1, (-1, sizes[1])).unflatten(0, (-1, sizes[0])).transpose(1, 2).flatten(2)


def modelopt(scratch, folder):
    import modelopt.torch.quantization as library
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import FP8QTensor

    config = copy.deepcopy(library.FP8_DEFAULT_CFG)
    config["quant_cfg"] += [*library.FP8_KV_CFG["quant_cfg"], {"quantizer_name": f"{PLAIN_LAYER}*", "enable": False}]
    model, rounded = tiny(), tiny()
    model.config.architectures = [type(model).__name__]
    library.quantize(model, config, lambda model: model(_PROMPTS))
    record(model, folder / "rounded.jsonl")
    export_hf_checkpoint(model, export_dir=scratch)
    # Its forward pass breaks a few ties otherwise than its export does, so the exported codes are read back.
    stored = load_file(scratch / "model.safetensors")
    for name in [name for name in stored if f"{name}_scale" in stored]:
        codes = FP8QTensor(stored[name].shape, torch.float32, stored[name])
        rounded.get_parameter(name).copy_(codes.dequantize(scale=stored[f"{name}_scale"]))
    record(rounded, folder / "float32.jsonl")


def by_tensor(family, wanted, encode, declared, scratch, folder):
    """`encode` turns a stored tensor into the format's tensors, and into what the library makes of those again."""
    tiny(family).save_pretrained(scratch)
    path = scratch / "model.safetensors"
    stored, rounded = load_file(path), load_file(path)
    for name in filter(wanted, rounded):
        parts, rounded[name] = encode(name, stored.pop(name))
        stored |= parts
    save_file({name: each.contiguous() for name, each in rounded.items()}, path, {"format": "pt"})
    model = transformers.AutoModelForCausalLM.from_pretrained(scratch, experts_implementation="eager")
    record(model, folder / "float32.jsonl")
    save_file({name: each.contiguous() for name, each in stored.items()}, path, {"format": "pt"})
    settings = json.loads((scratch / "config.json").read_text()) | {"quantization_config": declared}
    (scratch / "config.json").write_text(json.dumps(settings, indent=1))


def fp8(weight, sizes):
    import compressed_tensors.quantization as library

    args = library.QuantizationArgs(type="float", strategy="block", block_structure=sizes)
    scale = blocks_of(weight, sizes).abs().amax(-1) / 448
    codes = library.quantize(weight, scale, None, args, torch.float8_e4m3fn)
    return codes, scale, library.dequantize(codes, scale, None, args)


def block_fp8(name, weight):
    codes, scale, rounded = fp8(weight, [24, 16])
    return {name: codes, f"{name}_scale_inv": scale}, rounded


def split_experts(name, stacked):
    """As llm-compressor stores Llama 4's."""
    prefix, _, stack = name.rpartition(".")
    projections, parts, rounded = ["gate", "up"] if stack == "gate_up_proj" else ["down"], {}, []
    for expert, weight in enumerate(stacked.mT):
        for projection, half in zip(projections, weight.chunk(len(projections)), strict=True):
            codes, scale, again = fp8(half, [1, half.shape[1]])
            linear = f"{prefix}.{expert}.{projection}_proj"
            parts |= {f"{linear}.weight": codes, f"{linear}.weight_scale": scale}
            rounded.append(again)
    return parts, torch.cat(rounded).view(stacked.mT.shape).mT


def awq(name, weight):
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.quantize.quantizer import AwqQuantizer
    from awq.utils.packing_utils import dequantize_gemm

    quantizer, linear = object.__new__(AwqQuantizer), torch.nn.Linear(*weight.shape[::-1], bias=False)
    quantizer.group_size, quantizer.zero_point, quantizer.w_bit = 16, True, 4
    linear.weight.data, scales, zeros = quantizer.pseudo_quantize_tensor(weight)
    packed = WQLinear_GEMM.from_linear(linear, 4, 16, scales=scales.T.contiguous(), zeros=zeros.T.contiguous())
    parts = {name.removesuffix("weight") + part: each for part, each in packed.state_dict().items()}
    return parts, dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, 16).T


def mxfp4(name, stacked):
    from modelopt.torch.quantization.qtensor import MXFP4QTensor

    packed, scales = MXFP4QTensor.quantize(stacked.mT.contiguous(), 32)
    blocks = packed._quantized_data.unflatten(-1, (-1, 16))
    rounded = packed.dequantize(torch.float32, scale=scales, block_sizes={-1: 32}).mT
    return {f"{name}_blocks": blocks, f"{name}_scales": scales.view(blocks.shape[:-1])}, rounded


def auto_round(family, layout, scratch, folder, **options):
    """Its own linears unpack the weights for the recording."""
    from auto_round import AutoRound
    from auto_round.export.export_to_awq.utils import dequantize_gemm
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp
    from tokenizers import Tokenizer, models

    rounded, tokenizer = tiny(family), Tokenizer(models.WordLevel({"a": 0}, "a"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)
    options |= {"bits": 4, "group_size": 16, "iters": 0, "disable_opt_rtn": True, "device_map": "cpu"}
    AutoRound(tiny(family), tokenizer, **options).quantize_and_save(str(scratch / "made"), format=layout)
    for path in next(scratch.rglob("config.json")).parent.iterdir():
        shutil.copy(path, scratch)
    stored = load_file(scratch / "model.safetensors")
    declared = json.loads((scratch / "config.json").read_text())["quantization_config"]
    packing = declared.get("packing_format", "auto_gptq")
    for name in [name.removesuffix(".qweight") for name in stored if name.endswith(".qweight")]:
        words, zeros, scales = (stored[f"{name}.{part}"] for part in ("qweight", "qzeros", "scales"))
        if "awq" in packing:
            weight = dequantize_gemm(words, zeros, scales.float(), 4, 16)
        else:
            kind = qlinear_torch_zp if "auto_gptq" in packing else qlinear_torch
            bits = 32 * zeros.shape[1] // scales.shape[1]
            linear = kind.QuantLinear(bits, 16, 16 * len(scales), scales.shape[1], False)
            linear.qweight, linear.qzeros, linear.scales = words, zeros, scales.float()
            weight = linear(torch.eye(16 * len(scales)))
        rounded.get_submodule(name).weight.copy_(weight.T)
    record(rounded, folder / "float32.jsonl")


_CHANNELS = {"num_bits": 8, "type": "float", "strategy": "channel"}
WRITERS = {
    "ct-fp8-tensor": partial(compressed_tensors, "FP8", cache=True),
    "ct-fp8-dynamic": partial(compressed_tensors, "FP8_DYNAMIC"),
    "ct-int8": partial(compressed_tensors, "W8A8"),
    "ct-w4a16": partial(compressed_tensors, "W4A16", group_size=16),
    "ct-w4a16-asymmetric": partial(compressed_tensors, "W4A16_ASYM", group_size=16),
    "ct-w4a16-act-order": partial(compressed_tensors, "W4A16", group_size=16, actorder="group"),
    "ct-llama4-experts": partial(
        by_tensor,
        "llama4_text",
        lambda name: ".experts." in name,
        split_experts,
        {"quant_method": "compressed-tensors", "format": "float-quantized"}
        | {"config_groups": {"group_0": {"targets": ["re:.*experts.*"], "weights": _CHANNELS}}},
    ),
    "block-fp8": partial(
        by_tensor,
        "deepseek_v3",
        lambda name: "_proj" in name and ".experts.2." not in name,
        block_fp8,
        {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [24, 16]},
    ),
    "modelopt-fp8": modelopt,
    "awq": partial(
        by_tensor,
        "mixtral",
        lambda name: "_proj" in name or (".experts." in name and ".1.block_sparse_moe.experts.2" not in name),
        awq,
        {"quant_method": "awq", "bits": 4, "group_size": 16, "zero_point": True, "version": "gemm"},
    ),
    "mxfp4": partial(by_tensor, "gpt_oss", lambda name: name.endswith("_proj"), mxfp4, {"quant_method": "mxfp4"}),
    "gptq": partial(auto_round, "llama", "auto_gptq", sym=False, layer_config={PLAIN_LAYER: {"bits": 16}}),
    "auto-round": partial(auto_round, "llama", "auto_round", layer_config={PLAIN_LAYER: {"bits": 8}}),
    "auto-round-v2": partial(auto_round, "llama", "auto_round:gptqmodel", sym=False),
    "auto-round-awq": partial(auto_round, "llama", "auto_round:auto_awq", sym=False),
}

if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for wanted in sys.argv[1:] or WRITERS:
        torch.manual_seed(0)
        (WRITTEN / wanted).mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as made:
            WRITERS[wanted](Path(made), WRITTEN / wanted)
            keep(Path(made), WRITTEN / wanted)
