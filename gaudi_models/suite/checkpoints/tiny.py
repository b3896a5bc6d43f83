"""Seeded random checkpoints in the real on-disk format.

Between them they leave no setting at its default. Weights are scaled so that attention is selective and
logits are peaked: with the usual initialisation everything is flat, and faults hide.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from torch import Tensor

from gaudi_models.suite.checkpoints.weights import Weights, add_large_scores, draw, save_checkpoint, save_json

_SPECIAL_TOKENS = ["<unk>", "<bos>", "<eos>"]
_CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}[{{ message['role'] }}] {{ message['content'] }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}[assistant] {% endif %}"
)
_LOGIT_SPREAD = 2.5

_SHARED: dict[str, Any] = {
    "vocab_size": 259,  # no number of ranks divides it
    "hidden_size": 96,
    "intermediate_size": 148,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "max_position_embeddings": 32768,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-3,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 2,
}
CONFIGS: dict[str, dict[str, Any]] = {
    "llama": {
        "num_attention_heads": 12,
        "num_key_value_heads": 3,
        "attention_bias": True,
        "mlp_bias": True,
        "rope_theta": 5000.0,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 4.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        },
    },
    "mistral": {
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 256,  # the long workload runs past it
        "sliding_window": 40,
        "rope_theta": 20000.0,
        "rope_scaling": {"type": "linear", "factor": 2.0},
    },
    "qwen2": {
        "num_key_value_heads": 8,
        "use_sliding_window": True,
        "sliding_window": 24,
        "max_window_layers": 1,
        "tie_word_embeddings": True,
        "rope_theta": 1e7,
        "rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8192},
    },
    "qwen2_moe": {
        "num_hidden_layers": 3,
        "num_key_value_heads": 4,
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 36,
        "shared_expert_intermediate_size": 76,
        "mlp_only_layers": [0],
        "norm_topk_prob": False,
        "rope_theta": 1e7,
    },
    "gemma": {
        "num_key_value_heads": 1,
        "head_dim": 32,
        "hidden_act": "gelu_pytorch_tanh",
        "tie_word_embeddings": True,
        "rope_theta": 3000.0,
    },
}


def build_tiny(family: str, folder: Path, seed: int = 0, **overrides: Any) -> None:
    config = _SHARED | CONFIGS[family] | {"model_type": family} | overrides
    weights = _TinyWeights(config, seed).draw_all()
    save_checkpoint(folder, config, weights, shards=3 if family in ("llama", "qwen2_moe") else 1)
    _save_tokenizer(folder, adds_bos=not family.startswith("qwen2"))


class _TinyWeights:
    """Written from the checkpoint format, not from our modules, so that a wrong name there cannot pass."""

    def __init__(self, config: dict[str, Any], seed: int) -> None:
        self.suffix = f" {seed}" if seed else ""
        self.config, self.family, self.hidden = config, config["model_type"], config["hidden_size"]
        self.head_dim = config.get("head_dim") or self.hidden // config["num_attention_heads"]
        self.embedding_spread = _LOGIT_SPREAD / self.hidden**0.5
        # What a block adds to the residual stream is about as large as what is already there.
        self.stream = _LOGIT_SPREAD if self.family == "gemma" else self.embedding_spread

    def draw_all(self) -> Weights:
        tables = ["model.embed_tokens.weight"] + ([] if self.config["tie_word_embeddings"] else ["lm_head.weight"])
        vocab = self.config["vocab_size"]
        weights = {name: self._draw(name, vocab, self.hidden) * self.embedding_spread for name in tables}
        # Mixed signs, or a tied head would only ever repeat the last token.
        weights |= self._norm("model.norm", signs=self._draw("signs", self.hidden).sign())
        for layer in range(self.config["num_hidden_layers"]):
            for part in self._layer(layer):
                weights |= part
        if self.family.startswith("qwen2") and self.config.get("qkv_bias", True):
            add_large_scores(weights, 0, self.head_dim)
        return weights

    def _layer(self, layer: int) -> Iterator[Weights]:
        config, prefix = self.config, f"model.layers.{layer}"
        queries, keys = (config[f"num_{kind}_heads"] * self.head_dim for kind in ("attention", "key_value"))
        bias = config.get("attention_bias", False)
        qkv_bias = config.get("qkv_bias", bias or self.family.startswith("qwen2"))
        yield self._norm(f"{prefix}.input_layernorm") | self._norm(f"{prefix}.post_attention_layernorm")
        yield self._linear(f"{prefix}.self_attn.q_proj", self.hidden, queries, 1.25, qkv_bias)
        yield self._linear(f"{prefix}.self_attn.k_proj", self.hidden, keys, 1.25, qkv_bias)
        yield self._linear(f"{prefix}.self_attn.v_proj", self.hidden, keys, 1.0, qkv_bias)
        yield self._linear(f"{prefix}.self_attn.o_proj", queries, self.hidden, self.stream, bias)
        sparse = (layer + 1) % config.get("decoder_sparse_step", 1) == 0
        if not (config.get("num_experts") and sparse and layer not in config["mlp_only_layers"]):
            yield self._mlp(f"{prefix}.mlp", config["intermediate_size"])
            return
        yield self._linear(f"{prefix}.mlp.gate", self.hidden, config["num_experts"], 2.0)
        yield self._linear(f"{prefix}.mlp.shared_expert_gate", self.hidden, 1, 1.0)
        yield self._mlp(f"{prefix}.mlp.shared_expert", config["shared_expert_intermediate_size"])
        for expert in range(config["num_experts"]):
            yield self._mlp(f"{prefix}.mlp.experts.{expert}", config["moe_intermediate_size"])

    def _mlp(self, prefix: str, width: int) -> Weights:
        bias = self.config.get("mlp_bias", False)
        return (
            self._linear(f"{prefix}.gate_proj", self.hidden, width, 1.0, bias)
            | self._linear(f"{prefix}.up_proj", self.hidden, width, 1.0, bias)
            | self._linear(f"{prefix}.down_proj", width, self.hidden, self.stream, bias)
        )

    def _linear(self, name: str, inputs: int, outputs: int, gain: float, bias: bool = False) -> Weights:
        weights = {f"{name}.weight": self._draw(f"{name}.weight", outputs, inputs) * (gain / inputs**0.5)}
        return weights | ({f"{name}.bias": self._draw(f"{name}.bias", outputs) * (gain / 4)} if bias else {})

    def _norm(self, name: str, signs: Tensor | int = 1) -> Weights:
        gain = (1 + self._draw(name, self.hidden) / 4) * signs
        return {f"{name}.weight": gain - 1 if self.family == "gemma" else gain}

    def _draw(self, name: str, *shape: int) -> Tensor:
        return draw(f"{self.family} {name}{self.suffix}", *shape)


def _save_tokenizer(folder: Path, adds_bos: bool) -> None:
    """One token for each byte."""
    symbols = _SPECIAL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(_SPECIAL_TOKENS)
    if adds_bos:
        tokenizer.post_processor = processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", 1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    special = {"unk_token": "<unk>", "bos_token": "<bos>", "eos_token": "<eos>", "pad_token": "<eos>"}
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": _CHAT_TEMPLATE}
    save_json(folder / "tokenizer_config.json", settings | special)
