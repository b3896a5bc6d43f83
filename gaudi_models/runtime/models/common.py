"""The config keys that all families share, in the spellings of transformers 4 and 5."""

import math
from collections.abc import Callable
from dataclasses import replace

from gaudi_models.base import limits
from gaudi_models.inputs.settings import Settings
from gaudi_models.runtime.models.config import ModelConfig, MoeConfig, RopeConfig

_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "relu": "relu",
}
_ROPE_KINDS = ("default", "linear", "dynamic", "llama3", "yarn")
_ROPE_KEYS = {
    *("rope_type", "type", "rope_theta", "factor", "original_max_position_embeddings", "partial_rotary_factor"),
    *("low_freq_factor", "high_freq_factor"),
    *("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
}


def read_decoder(settings: Settings, activation_key: str = "hidden_act") -> ModelConfig:
    """A decoder with no biases, windows or experts; a family adds those."""
    if settings.has("quantization_config"):
        source = f"{settings.source}, quantization_config"
        Settings(settings.values["quantization_config"], source).choice("quant_method", ["gptq"], "gptq")
    settings.refuse("per_layer_config", harmless={})
    hidden_size, heads = settings.integer("hidden_size"), settings.integer("num_attention_heads")
    kv_heads = settings.integer("num_key_value_heads", heads)
    if heads % kv_heads:
        raise settings.error("num_key_value_heads", f"does not divide num_attention_heads = {heads}")
    head_dim = settings.integer("head_dim", hidden_size // heads, limit=limits.HEAD_SIZE)
    if head_dim % 2:
        raise settings.error("head_dim" if settings.has("head_dim") else "hidden_size", "gives an odd head size")
    num_layers, pad = settings.integer("num_hidden_layers", limit=limits.LAYERS), settings.values.get("pad_token_id")
    return ModelConfig(
        family=settings.values["model_type"],
        vocab_size=settings.integer("vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=settings.integer("intermediate_size"),
        num_layers=num_layers,
        num_heads=heads,
        num_kv_heads=kv_heads,
        head_dim=head_dim,
        max_positions=settings.integer("max_position_embeddings"),
        activation=_ACTIVATIONS[settings.choice(activation_key, _ACTIVATIONS, "silu")],
        norm_eps=settings.number("rms_norm_eps", 1e-6),
        rope=_read_rope(settings),
        windows=(None,) * num_layers,
        tie_embeddings=settings.flag("tie_word_embeddings"),
        attention_dropout=settings.share("attention_dropout", 0.0),
        pad_token_id=pad if type(pad) is int and 0 <= pad < settings.integer("vocab_size") else None,
        fused_qkv=settings.flag("fused_qkv"),
        plain_ops=tuple(op for op in ("rope", "rms_norm") if not settings.flag(f"use_fused_{op}", True)),
    )


def read_experts(settings: Settings, width_key: str, normalize_weights: bool) -> MoeConfig | None:
    """Routed experts, and no shared one."""
    count_key = "num_local_experts" if settings.has("num_local_experts") else "num_experts"
    count = settings.integer(count_key, minimum=0, limit=limits.EXPERTS)
    per_token = settings.integer("num_experts_per_tok")
    num_layers = settings.integer("num_hidden_layers", limit=limits.LAYERS)
    step, dense = settings.integer("decoder_sparse_step", 1), settings.integers("mlp_only_layers")
    layers = frozenset(range(step - 1, num_layers, step)).difference(dense)
    if not (count and layers):
        return None
    if per_token > count:
        raise settings.error(count_key, f"is less than num_experts_per_tok = {per_token}")
    return MoeConfig(
        layers=layers,
        num_experts=count,
        experts_per_token=per_token,
        expert_size=settings.integer(width_key),
        normalize_weights=normalize_weights,
        balance_weight=settings.share("router_aux_loss_coef", MoeConfig.balance_weight),
        jitter=settings.share("router_jitter_noise", 0.0),
    )


def read_windows(settings: Settings, enabled: bool, slides: Callable[[int], bool]) -> tuple[int | None, ...]:
    """`layer_types` says which layers slide; older configs leave that to the family's rule."""
    num_layers = settings.integer("num_hidden_layers", limit=limits.LAYERS)
    window = settings.integer("sliding_window") if enabled and settings.has("sliding_window") else None
    if not settings.has("layer_types"):
        return tuple(window if slides(layer) else None for layer in range(num_layers))
    kinds = settings.values["layer_types"]
    if not isinstance(kinds, list) or len(kinds) != num_layers:
        raise settings.error("layer_types", f"must have one entry for each of the {num_layers} layers")
    if any(kind not in ("full_attention", "sliding_attention") for kind in kinds):
        raise settings.lacking("layer_types", "may hold only full_attention and sliding_attention")
    if window is None and "sliding_attention" in kinds:
        raise settings.error("layer_types", "has sliding layers, but no sliding window is switched on")
    return tuple(window if kind == "sliding_attention" else None for kind in kinds)


def _read_rope(settings: Settings) -> RopeConfig:
    key = "rope_scaling" if settings.has("rope_scaling") else "rope_parameters"
    rope = Settings(settings.values.get(key) or {}, f"{settings.source}, {key}")
    kind = rope.choice("rope_type" if rope.has("rope_type") else "type", _ROPE_KINDS, "default")
    for unknown in sorted(rope.values.keys() - _ROPE_KEYS):
        rope.refuse(unknown)
    for place in (settings, rope):
        place.refuse("partial_rotary_factor", harmless=1)

    positions = settings.integer("max_position_embeddings")
    config = RopeConfig(kind, rope.number("rope_theta", settings.number("rope_theta", 10000.0)), positions)
    if kind == "default":
        return config
    if kind in ("linear", "dynamic"):
        return replace(config, factor=rope.number("factor"))

    original = "original_max_position_embeddings"
    config = replace(config, trained_positions=settings.integer(original, rope.integer(original, positions)))
    if kind == "yarn":
        return _read_yarn(rope, replace(config, factor=rope.number("factor", positions / config.trained_positions)))
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if high <= low:
        raise rope.error("high_freq_factor", "must be above low_freq_factor")
    return replace(config, factor=rope.number("factor"), low_freq_factor=low, high_freq_factor=high)


def _read_yarn(rope: Settings, config: RopeConfig) -> RopeConfig:
    def sharpening(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(config.factor, 1))

    implied = sharpening(1)
    if rope.values.get("mscale") and rope.values.get("mscale_all_dim"):
        implied = sharpening(rope.number("mscale")) / sharpening(rope.number("mscale_all_dim"))
    return replace(
        config,
        beta_fast=rope.number("beta_fast", config.beta_fast),
        beta_slow=rope.number("beta_slow", config.beta_slow),
        truncate=rope.flag("truncate", True),
        attention_factor=rope.number("attention_factor", implied),
    )
