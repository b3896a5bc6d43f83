"""The config keys that all families share, in the spellings of transformers 4 and 5."""

from collections.abc import Callable

from gaudi_models.base import limits
from gaudi_models.inputs.settings import Settings
from gaudi_models.runtime.models.config import ModelConfig, MoeConfig
from gaudi_models.runtime.models.rope_settings import read_rope

_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "relu": "relu",
}


def read_decoder(settings: Settings, activation_key: str = "hidden_act") -> ModelConfig:
    """A decoder with no biases, windows or experts; a family adds those."""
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
        rope=read_rope(settings, head_dim),
        windows=(None,) * num_layers,
        tie_embeddings=settings.flag("tie_word_embeddings"),
        attention_dropout=settings.share("attention_dropout", 0.0),
        pad_token_id=pad if type(pad) is int and 0 <= pad < settings.integer("vocab_size") else None,
        fused_qkv=settings.flag("fused_qkv"),
        plain_ops=tuple(op for op in ("rope", "rms_norm") if not settings.flag(f"use_fused_{op}", True)),
    )


def read_experts(
    settings: Settings, width_key: str, normalize_weights: bool, count_key: str = "num_experts"
) -> MoeConfig | None:
    """Routed experts, and no shared one."""
    count_key = "num_local_experts" if settings.has("num_local_experts") else count_key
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
