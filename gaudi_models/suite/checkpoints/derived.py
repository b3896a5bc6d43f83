"""A small Llama's weights rearranged into each other family.

The results write real text and have real outliers. They are derived checkpoints: none is a published
Mistral, Qwen or Gemma.
"""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from gaudi_models.checkpoint import Checkpoint
from gaudi_models.suite.checkpoints.weights import Weights, add_large_scores, draw, save_checkpoint, shuffled

Config = dict[str, Any]

_KEPT_SETTINGS = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("num_key_value_heads", "max_position_embeddings", "hidden_act", "rms_norm_eps", "rope_theta"),
    *("tie_word_embeddings", "bos_token_id", "eos_token_id", "pad_token_id"),
)
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "generation_config.json")
_LARGE_SCORE_LAYERS = (0, 1, 27)
_EXPERT_GAINS = (0.85, 0.95, 1.05, 1.15)
_EXPERT_SIZE = 256
_SPARSE_STEP = 3


def build_derived(family: str, source: Checkpoint, folder: Path) -> None:
    config = {key: source.settings[key] for key in _KEPT_SETTINGS} | {"model_type": family}
    weights = {name: source.read(name).float() for name in source.tensor_files}
    _RECIPES[family](config, weights)
    save_checkpoint(folder, config, weights)
    for name in _TOKENIZER_FILES:
        shutil.copyfile(source.folder / name, folder / name)


def _to_mistral(config: Config, weights: Weights) -> None:
    # These weights lean on the first token, and turn to noise once a window loses sight of it.
    config["sliding_window"] = 4096


def _to_qwen2(config: Config, weights: Weights) -> None:
    for name, weight in list(weights.items()):
        if name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight")):
            weights[name.replace(".weight", ".bias")] = draw(name, len(weight)) / 256
    for layer in _LARGE_SCORE_LAYERS:
        add_large_scores(weights, layer, config["hidden_size"] // config["num_attention_heads"])


def _to_qwen2_moe(config: Config, weights: Weights) -> None:
    _to_qwen2(config, weights)
    config.update(
        num_experts=len(_EXPERT_GAINS),
        num_experts_per_tok=2,
        norm_topk_prob=True,
        decoder_sparse_step=_SPARSE_STEP,
        moe_intermediate_size=_EXPERT_SIZE,
        shared_expert_intermediate_size=config["intermediate_size"] - _EXPERT_SIZE,
    )
    for layer in range(_SPARSE_STEP - 1, config["num_hidden_layers"], _SPARSE_STEP):
        _split_into_experts(f"model.layers.{layer}.mlp", weights)


def _split_into_experts(mlp: str, weights: Weights) -> None:
    """Most neurons become the shared expert. Each routed expert is the rest, shuffled, with a gain of its own."""
    gate, up, down = (weights.pop(f"{mlp}.{name}_proj.weight") for name in ("gate", "up", "down"))
    hidden = gate.shape[1]

    def add_expert(name: str, neurons: torch.Tensor, gain: float) -> None:
        weights[f"{mlp}.{name}.gate_proj.weight"] = gate[neurons]
        weights[f"{mlp}.{name}.up_proj.weight"] = up[neurons]
        weights[f"{mlp}.{name}.down_proj.weight"] = down[:, neurons] * gain

    add_expert("shared_expert", torch.arange(_EXPERT_SIZE, len(gate)), 2.0)  # its gate stays near one half
    weights[f"{mlp}.shared_expert_gate.weight"] = draw(f"{mlp} shared", 1, hidden) / 512
    for expert, gain in enumerate(_EXPERT_GAINS):
        add_expert(f"experts.{expert}", shuffled(f"{mlp} {expert}", _EXPERT_SIZE), gain)
    weights[f"{mlp}.gate.weight"] = draw(f"{mlp} router", len(_EXPERT_GAINS), hidden) / 8


def _to_gemma(config: Config, weights: Weights) -> None:
    """Gemma scales the embedding up and adds one to the norm weights; both are taken out beforehand."""
    config["head_dim"] = config["hidden_size"] // config["num_attention_heads"]
    scale = config["hidden_size"] ** 0.5
    weights["model.embed_tokens.weight"] /= scale
    weights["model.norm.weight"] *= scale  # the head is tied to the embedding
    for name in weights:
        if name.endswith("norm.weight"):
            weights[name] -= 1


_RECIPES: dict[str, Callable[[Config, Weights], None]] = {
    "mistral": _to_mistral,
    "qwen2": _to_qwen2,
    "qwen2_moe": _to_qwen2_moe,
    "gemma": _to_gemma,
}
