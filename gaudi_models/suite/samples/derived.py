"""A small Llama's weights rearranged into each other family.

The results write real text and have real outliers. They are derived checkpoints: none is a published model.
"""

import shutil
from pathlib import Path
from typing import Any

import torch

from gaudi_models.runtime.models import FAMILIES, read_config
from gaudi_models.runtime.models.checkpoint import DecoderCheckpoint
from gaudi_models.runtime.models.config import ModelConfig
from gaudi_models.suite.samples.weights import Weights, add_large_scores, draw, save_checkpoint, shuffled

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
_WINDOW = 4096  # these weights lean on the first token, and turn to noise once a window loses sight of it
# The real weights' value for each key that a family's sample may have. Other keys keep the family's default.
_FITTING = {
    "head_dim": 64,
    "query_pre_attn_scalar": 64,
    "hidden_activation": "silu",
    "num_experts": len(_EXPERT_GAINS),
    "num_local_experts": len(_EXPERT_GAINS),
    "num_experts_per_tok": 2,
    "norm_topk_prob": True,
    "decoder_sparse_step": _SPARSE_STEP,
    "moe_intermediate_size": 768,
}
_OWN_SETTINGS: dict[str, Config] = {
    "mistral": {"sliding_window": _WINDOW},
    "qwen2_moe": {
        **{key: _FITTING[key] for key in ("num_experts", "num_experts_per_tok", "norm_topk_prob")},
        "decoder_sparse_step": _SPARSE_STEP,
        "moe_intermediate_size": _EXPERT_SIZE,
        "shared_expert_intermediate_size": 1536 - _EXPERT_SIZE,
    },
    "mixtral": {"num_local_experts": len(_EXPERT_GAINS), "intermediate_size": 768},
}
# What makes a new norm's input small beside its epsilon, outliers included.
_HEAD_SHRINK, _BLOCK_SHRINK = 2**-13, 2**-20


def build_derived(family: str, source: DecoderCheckpoint, folder: Path) -> None:
    fitting = {key: value for key, value in _FITTING.items() if key in FAMILIES[family].SAMPLE}
    settings = {key: source.settings[key] for key in _KEPT_SETTINGS} | {"model_type": family}
    settings |= _OWN_SETTINGS.get(family, fitting)
    weights = {name: source.read(name).float() for name in source.tensor_files}
    _rearrange(read_config(settings, f"the derived {family}"), weights)
    save_checkpoint(folder, settings, weights)
    for name in _TOKENIZER_FILES:
        shutil.copyfile(source.folder / name, folder / name)


def _rearrange(config: ModelConfig, weights: Weights) -> None:
    if config.qkv_bias:
        _add_biases(config, weights)
    for index in range(config.num_layers):
        layer = f"model.layers.{index}"
        if config.head_norms:
            for letter in "qk":
                linear, norm = f"{layer}.self_attn.{letter}_proj", f"{layer}.self_attn.{letter}_norm"
                _add_norm(config, weights, linear, norm, config.head_dim, _HEAD_SHRINK)
        if config.sandwich_norms:
            after_attention = f"{layer}.post_attention_layernorm"
            weights[f"{layer}.pre_feedforward_layernorm.weight"] = weights[f"{after_attention}.weight"]
            after = {"self_attn.o_proj": after_attention, "mlp.down_proj": f"{layer}.post_feedforward_layernorm"}
            for linear, norm in after.items():
                _add_norm(config, weights, f"{layer}.{linear}", norm, config.hidden_size, _BLOCK_SHRINK)
        if config.moe and index in config.moe.layers:
            _split_into_experts(f"{layer}.mlp", weights, shared=config.moe.shared_expert_size > 0)
    # What the family scales up or adds is taken out beforehand. The head is tied to the embedding.
    weights["model.embed_tokens.weight"] /= config.embedding_scale
    weights["model.norm.weight"] *= config.embedding_scale
    for name in weights:
        if name.endswith("norm.weight"):
            weights[name] -= config.norm_offset


def _add_biases(config: ModelConfig, weights: Weights) -> None:
    for name, weight in list(weights.items()):
        if name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight")):
            weights[name.replace(".weight", ".bias")] = draw(name, len(weight)) / 256
    for layer in _LARGE_SCORE_LAYERS:
        add_large_scores(weights, layer, config.head_dim)


def _add_norm(config: ModelConfig, weights: Weights, linear: str, norm: str, width: int, shrink: float) -> None:
    """A norm of values well below its epsilon is nearly a constant factor, which its weight undoes."""
    weights[f"{linear}.weight"] *= shrink
    weights[f"{norm}.weight"] = torch.full([width], config.norm_eps**0.5 / shrink)


def _split_into_experts(mlp: str, weights: Weights, shared: bool) -> None:
    """Each routed expert is some of the neurons, shuffled, with a gain of its own."""
    gate, up, down = (weights.pop(f"{mlp}.{name}_proj.weight") for name in ("gate", "up", "down"))
    hidden, half = gate.shape[1], len(gate) // 2

    def add_expert(name: str, neurons: torch.Tensor, gain: float) -> None:
        weights[f"{mlp}.{name}.gate_proj.weight"] = gate[neurons]
        weights[f"{mlp}.{name}.up_proj.weight"] = up[neurons]
        weights[f"{mlp}.{name}.down_proj.weight"] = down[:, neurons] * gain

    if not shared:
        # Experts 0 and 2 hold one half, and 1 and 3 the other. With opposite logits, one of each pair is chosen.
        for expert, gain in enumerate(_EXPERT_GAINS):
            add_expert(f"experts.{expert}", expert % 2 * half + shuffled(f"{mlp} {expert}", half), 1.5 + gain / 2)
        router = draw(f"{mlp} router", 2, hidden) / 256
        weights[f"{mlp}.gate.weight"] = torch.cat([router, -router]) + draw(f"{mlp} apart", 4, hidden) / 8192
        return
    add_expert("shared_expert", torch.arange(_EXPERT_SIZE, len(gate)), 2.0)  # its gate stays near one half
    weights[f"{mlp}.shared_expert_gate.weight"] = draw(f"{mlp} shared", 1, hidden) / 512
    for expert, gain in enumerate(_EXPERT_GAINS):
        add_expert(f"experts.{expert}", shuffled(f"{mlp} {expert}", _EXPERT_SIZE), gain)
    weights[f"{mlp}.gate.weight"] = draw(f"{mlp} router", len(_EXPERT_GAINS), hidden) / 8
