"""Packing a checkpoint in GPTQ's format. Weights are rounded to the nearest code; GPTQ's search is not run."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from gaudi_models.inputs.checkpoint import Checkpoint
from gaudi_models.runtime.models.checkpoint import DecoderCheckpoint
from gaudi_models.suite.samples.tiny import build_tiny
from gaudi_models.suite.samples.weights import Weights, save_json, shuffled


@dataclass(frozen=True)
class Packing:
    bits: int = 4
    group_size: int = 32  # -1: one group
    symmetric: bool = False
    act_order: bool = False
    version: int = 1
    declared_in: str = "config.json"  # or quantize_config.json; empty: nowhere, as in the first checkpoints
    by_word: bool = False  # GPTQModel takes version 1's ones off whole words, and its config says `pack_dtype`.

    def settings(self) -> dict[str, Any]:
        return {
            "quant_method": "gptq",
            "bits": self.bits,
            "group_size": self.group_size,
            "sym": self.symmetric,
            "desc_act": self.act_order,
            "checkpoint_format": "gptq" if self.version == 1 else "gptq_v2",
            **({"pack_dtype": "int32"} if self.by_word else {}),
        }


TINY_PACKINGS = {
    "llama": Packing(act_order=True),
    "mistral": Packing(symmetric=True, declared_in=""),
    "qwen2": Packing(bits=8, act_order=True, version=2),
    "qwen2_moe": Packing(symmetric=True, declared_in="quantize_config.json"),
    "gemma": Packing(group_size=-1, version=2),
    "qwen3": Packing(by_word=True),
    "phi3": Packing(act_order=True),
    "deepseek_v3": Packing(group_size=16, symmetric=True),
}
SMALL_PACKING = Packing(group_size=64, act_order=True)
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
# The format needs multiples of 8.
_TINY_WIDTHS = {"intermediate_size": 160, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 96}


def build_tiny_gptq(family: str, folder: Path, packing: Packing | None = None) -> None:
    plain = folder / "plain"
    plain.mkdir()
    build_tiny(family, plain, **_TINY_WIDTHS)
    build_gptq(
        DecoderCheckpoint(plain), folder, packing or TINY_PACKINGS.get(family, Packing()), with_a_zero_of_zero=True
    )
    shutil.rmtree(plain)


def build_gptq(source: DecoderCheckpoint, folder: Path, packing: Packing, with_a_zero_of_zero: bool = False) -> None:
    tensors: Weights = {}
    for name in (stored := Checkpoint(source.folder)).tensor_files:
        tensor = stored.read(name)
        if not source.config.usual_name(name).endswith(("_proj.weight", "_with_mqa.weight")):
            tensors[name] = tensor
            continue
        if with_a_zero_of_zero:  # as a group with no negative weight has, and version 1 cannot store as it is
            tensor[0] = tensor[0].abs()
        tensors |= packed(name.removesuffix(".weight"), tensor.float(), packing)
    file = (
        "model.safetensors" if packing.declared_in else f"{source.config.family}-4bit-{packing.group_size}g.safetensors"
    )
    save_file(tensors, folder / file, metadata={"format": "pt"})
    for path in filter(Path.exists, (source.folder / name for name in _TOKENIZER_FILES)):
        shutil.copyfile(path, folder / path.name)
    inside = {"quantization_config": packing.settings()} if packing.declared_in == "config.json" else {}
    save_json(folder / "config.json", source.settings | inside)
    if packing.declared_in and not inside:
        save_json(folder / packing.declared_in, packing.settings())


def packed(name: str, weight: Tensor, packing: Packing) -> Weights:
    """From [out, in]."""
    inputs, top = weight.shape[1], 2**packing.bits - 1
    places = shuffled(name, inputs) if packing.act_order else torch.arange(inputs)
    groups = places // (packing.group_size if packing.group_size > 0 else inputs)
    members = [weight[:, groups == group] for group in range(int(groups.max()) + 1)]
    low = torch.stack([each.amin(1) for each in members]).clamp(max=0)  # [groups, out]
    high = torch.stack([each.amax(1) for each in members]).clamp(min=0)
    if packing.symmetric:
        low = torch.minimum(low, -high)
        high = -low
    scales = ((high - low) / top).clamp(min=2**-14).half().float()
    zeros = torch.full_like(scales, (top + 1) / 2) if packing.symmetric else (-low / scales).round().clamp(0, top)
    codes = (weight.T / scales[groups] + zeros[groups]).round().clamp(0, top)
    stored_zeros = _words((zeros - int(packing.version == 1)) % (top + 1), packing.bits)
    if packing.by_word:
        stored_zeros = _words(zeros, packing.bits) - _words(torch.ones_like(zeros), packing.bits)
    parts = {
        "qweight": _words(codes.T, packing.bits).T.contiguous(),
        "qzeros": stored_zeros,
        "scales": scales.half() if packing.declared_in else scales,
    }
    parts |= {"g_idx": groups.int()} if packing.declared_in or packing.act_order else {}
    return {f"{name}.{part}": tensor for part, tensor in parts.items()}


def _words(codes: Tensor, bits: int) -> Tensor:
    return (codes.long().unflatten(1, (-1, 32 // bits)) << torch.arange(0, 32, bits)).sum(2).int().contiguous()
