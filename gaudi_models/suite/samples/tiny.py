"""Seeded random checkpoints in the real on-disk format.

Between them they leave no setting at its default. Weights are scaled so that attention is selective and
logits are peaked: with the usual initialisation everything is flat, and faults hide.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from torch import Tensor

from gaudi_models.runtime.models import FAMILIES, read_config
from gaudi_models.runtime.models.config import LatentConfig, ModelConfig, MoeConfig
from gaudi_models.suite.samples.weights import Weights, add_large_scores, draw, save_checkpoint, save_json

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
# vLLM's kernels want heads of 32 or more, and its ranks want sizes that they divide.
WIDE_HEADS: dict[str, Any] = {
    **{"hidden_size": 256, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 32},
    **{"intermediate_size": 256, "max_position_embeddings": 32768},
}
# Mistral has had no window since its second version. Qwen3 is published with no biases, and vLLM drops o_proj's.
_WIDE_AS_PUBLISHED: dict[str, dict[str, Any]] = {
    "mistral": {"sliding_window": None},
    "qwen3": {"attention_bias": False},
}
# Only a family that has one of these gets it: vLLM would give Qwen3-MoE a shared expert with no weights.
_WIDE_IF_PRESENT = {"moe_intermediate_size": 256, "shared_expert_intermediate_size": 256, "use_sliding_window": False}
_BARE = {
    "vocab_size": 259,
    "hidden_size": 64,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 16,
}
_WIDE = {"hidden_size": 128, "num_attention_heads": 32}  # for a default of 32 KV heads
_BARE_BY_FAMILY: dict[str, dict[str, Any]] = {
    # Qwen2's window has no effect without its switch.
    "qwen2": _WIDE | {"sliding_window": 8, "max_window_layers": 0},
    "qwen3": _WIDE | {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 0},
    **{family: {"num_hidden_layers": 1} for family in ("qwen2_moe", "qwen3_moe")},  # Their default experts are large.
    "mistral": {"rope_scaling": {"rope_type": "default"}},
    "gemma3_text": {"num_hidden_layers": 6, "num_attention_heads": 4},  # The sixth layer is the first with no window.
    "phi3": {"pad_token_id": None, "eos_token_id": None},
    "gpt_oss": {"num_hidden_layers": 1},
    "deepseek_v2": {
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 4,
    },
    "deepseek_v3": {
        "num_hidden_layers": 4,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "moe_intermediate_size": 4,
    },
}


def build_tiny(family: str, folder: Path, seed: int = 0, **overrides: Any) -> None:
    _build(_SHARED | FAMILIES[family].SAMPLE | {"model_type": family} | overrides, folder, seed, is_bare=False)


def wide_settings(family: str) -> dict[str, Any]:
    present = {name: value for name, value in _WIDE_IF_PRESENT.items() if name in FAMILIES[family].SAMPLE}
    return WIDE_HEADS | present | _WIDE_AS_PUBLISHED.get(family, {})


def build_bare(family: str, folder: Path) -> None:
    """Its config gives little but the sizes, so other settings have their defaults. Its weights are in fp32."""
    _build(_BARE | _BARE_BY_FAMILY.get(family, {}) | {"model_type": family}, folder, 0, is_bare=True)


def _build(settings: dict[str, Any], folder: Path, seed: int, is_bare: bool) -> None:
    config = read_config(settings, f"the sample of {settings['model_type']}")
    weights, is_qwen = _TinyWeights(config, seed).draw_all(), config.family.startswith("qwen")
    if not is_bare and config.family.startswith("qwen2") and config.qkv_bias:
        add_large_scores(weights, 0, config.head_dim)
    shards = 3 if config.family in ("llama", "qwen2_moe") else 1
    save_checkpoint(folder, settings, weights, shards, "float32" if is_bare else "bfloat16")
    _save_tokenizer(folder, adds_bos=not is_qwen)


class _TinyWeights:
    """Written from the checkpoint format, not from our modules. The reference refuses a name that is missing."""

    def __init__(self, config: ModelConfig, seed: int) -> None:
        self.suffix = f" {seed}" if seed else ""
        self.config, self.family, self.hidden = config, config.family, config.hidden_size
        self.embedding_spread = _LOGIT_SPREAD / self.hidden**0.5
        # What a block adds to the residual stream is about as large as what is already there.
        self.stream = self.embedding_spread if config.embedding_scale == 1 else _LOGIT_SPREAD
        self.stream *= config.input_scale / config.residual_scale

    def draw_all(self) -> Weights:
        config = self.config
        tables = ["model.embed_tokens.weight"] + ([] if config.tie_embeddings else ["lm_head.weight"])
        weights = {name: self._draw(name, config.vocab_size, self.hidden) * self.embedding_spread for name in tables}
        # Mixed signs, or a tied head would only ever repeat the last token.
        weights |= self._norm("model.norm", gain=self._draw("signs", self.hidden).sign())
        for layer in range(config.num_layers):
            for part in self._layer(layer):
                weights |= part
        return weights

    def _layer(self, layer: int) -> Iterator[Weights]:
        config, moe, prefix = self.config, self.config.moe, f"model.layers.{layer}"
        yield self._norm(f"{prefix}.input_layernorm")
        yield self._norm(f"{prefix}.post_attention_layernorm", gain=self.stream if config.sandwich_norms else 1)
        if config.sandwich_norms:
            yield self._norm(f"{prefix}.pre_feedforward_layernorm")
            yield self._norm(f"{prefix}.post_feedforward_layernorm", gain=self.stream)
        attention = f"{prefix}.self_attn"
        yield from self._latent(attention, config.latent) if config.latent else self._attention(attention)
        if moe and layer in moe.layers:
            yield from self._experts(f"{prefix}.mlp", moe)
        else:
            yield self._mlp(f"{prefix}.mlp", config.intermediate_size, config.mlp_bias)

    def _attention(self, prefix: str) -> Iterator[Weights]:
        config = self.config
        queries, keys = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
        if config.fused_weights:
            yield self._linear(f"{prefix}.qkv_proj", self.hidden, queries + 2 * keys, 1.1, config.qkv_bias)
        else:
            yield self._linear(f"{prefix}.q_proj", self.hidden, queries, 1.25, config.qkv_bias)
            yield self._linear(f"{prefix}.k_proj", self.hidden, keys, 1.25, config.qkv_bias)
            yield self._linear(f"{prefix}.v_proj", self.hidden, keys, 1.0, config.qkv_bias)
        yield self._linear(f"{prefix}.o_proj", queries, self.hidden, self.stream, config.output_bias)
        for name in ("q_norm", "k_norm") if config.head_norms else ():
            yield self._norm(f"{prefix}.{name}", config.head_dim, gain=1.25)
        if config.sinks:  # They take a good share of the attention, even beside many keys.
            yield {f"{prefix}.sinks": 2 + self._draw(f"{prefix}.sinks", config.num_heads)}

    def _latent(self, prefix: str, latent: LatentConfig) -> Iterator[Weights]:
        config, heads, turned = self.config, self.config.num_heads, self.config.rope.width
        if latent.query_rank:
            yield self._linear(f"{prefix}.q_a_proj", self.hidden, latent.query_rank, 1.0, config.qkv_bias)
            yield self._norm(f"{prefix}.q_a_layernorm", latent.query_rank)
        queries = f"{prefix}.q_b_proj" if latent.query_rank else f"{prefix}.q_proj"
        yield self._linear(queries, latent.query_rank or self.hidden, heads * config.head_dim, 1.25)
        yield self._linear(f"{prefix}.kv_a_proj_with_mqa", self.hidden, latent.rank + turned, 1.25, config.qkv_bias)
        yield self._norm(f"{prefix}.kv_a_layernorm", latent.rank)
        yield self._linear(f"{prefix}.kv_b_proj", latent.rank, heads * (config.head_dim - turned + latent.value_dim), 1)
        yield self._linear(f"{prefix}.o_proj", heads * latent.value_dim, self.hidden, self.stream, config.output_bias)

    def _experts(self, prefix: str, moe: MoeConfig) -> Iterator[Weights]:
        has_biases, corrected = bool(moe.clamp), bool(moe.grouping and moe.grouping.corrected)
        router = f"{prefix}.router" if moe.clamp else f"{prefix}.gate"
        yield self._linear(router, self.hidden, moe.num_experts, 1.0 if corrected else 2.0, has_biases)
        if corrected:
            yield {f"{router}.e_score_correction_bias": self._draw(f"{router} correction", moe.num_experts) / 8}
        if moe.grouping:
            yield self._mlp(f"{prefix}.shared_experts", moe.shared_expert_size, self.config.mlp_bias)
        elif moe.shared_expert_size:
            yield self._linear(f"{prefix}.shared_expert_gate", self.hidden, 1, 1.0)
            yield self._mlp(f"{prefix}.shared_expert", moe.shared_expert_size, self.config.mlp_bias)
        for expert in range(moe.num_experts):
            yield self._mlp(f"{prefix}.experts.{expert}", moe.expert_size, has_biases)

    def _mlp(self, prefix: str, width: int, bias: bool) -> Weights:
        weights: Weights = {}
        for name, parts in {"gate_up": 2}.items() if self.config.fused_weights else {"gate": 1, "up": 1}.items():
            weights |= self._linear(f"{prefix}.{name}_proj", self.hidden, parts * width, 1.0, bias)
        return weights | self._linear(f"{prefix}.down_proj", width, self.hidden, self.stream, bias)

    def _linear(self, name: str, inputs: int, outputs: int, gain: float, bias: bool = False) -> Weights:
        weights = {f"{name}.weight": self._draw(f"{name}.weight", outputs, inputs) * (gain / inputs**0.5)}
        return weights | ({f"{name}.bias": self._draw(f"{name}.bias", outputs) * (gain / 4)} if bias else {})

    def _norm(self, name: str, width: int = 0, gain: Tensor | float = 1) -> Weights:
        return {f"{name}.weight": (1 + self._draw(name, width or self.hidden) / 4) * gain - self.config.norm_offset}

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
