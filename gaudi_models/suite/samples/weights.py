"""Drawing, spiking and saving weights."""

import json
import zlib
from pathlib import Path
from typing import Any

import numpy
import torch
from safetensors.torch import save_file
from torch import Tensor

from gaudi_models.runtime.models import read_config
from gaudi_models.runtime.models.published import as_published

Weights = dict[str, Tensor]

_LARGE_SCORE = 2048


def _random_state(name: str) -> numpy.random.RandomState:
    # numpy promises never to change RandomState's stream, so one baseline holds on every stack.
    return numpy.random.RandomState(zlib.crc32(name.encode()))


def draw(name: str, *shape: int) -> Tensor:
    """Standard normal values that depend on the name alone."""
    return torch.from_numpy(_random_state(name).standard_normal(shape)).float()


def shuffled(name: str, count: int) -> Tensor:
    return torch.from_numpy(_random_state(name).permutation(count))


def add_large_scores(weights: Weights, layer: int, head_dim: int) -> None:
    """Lifts all of a layer's attention scores to about 2,048, as Qwen2's Q and K biases do.

    The slowest rotary pair barely turns, so its bias adds nearly the same to every score. Exact
    arithmetic cancels that in the softmax; bf16 scores, 8 or 16 apart up there, lose everything else.
    """
    for projection in ("q_proj", "k_proj"):
        prefix = f"model.layers.{layer}.self_attn.{projection}"
        weight, bias = weights[f"{prefix}.weight"], weights[f"{prefix}.bias"]
        for row in (head_dim // 2 - 1, head_dim - 1):
            weight[row::head_dim] = 0
            bias[row::head_dim] = 0
        bias[head_dim // 2 - 1 :: head_dim] = round((_LARGE_SCORE * head_dim**0.5) ** 0.5)


def save_checkpoint(
    folder: Path, config: dict[str, Any], weights: Weights, shards: int = 1, dtype: str = "bfloat16"
) -> None:
    """In transformers 4's spelling, as published checkpoints are, which every release reads."""
    architecture = "".join(map(str.capitalize, config["model_type"].removesuffix("_text").split("_"))) + "ForCausalLM"
    weights = as_published(read_config(config, "config.json"), weights)
    save_json(folder / "config.json", config | {"architectures": [architecture], "torch_dtype": dtype})
    files: dict[str, str] = {}
    for shard in range(shards):
        file = f"model-{shard + 1:05}-of-{shards:05}.safetensors" if shards > 1 else "model.safetensors"
        part = {name: weights[name].to(getattr(torch, dtype)).contiguous() for name in list(weights)[shard::shards]}
        save_file(part, folder / file, metadata={"format": "pt"})
        files |= dict.fromkeys(part, file)
    if shards > 1:
        save_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": files})


def save_json(path: Path, values: dict[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=2, sort_keys=True) + "\n")
