from dataclasses import replace

from gaudi_models.config import ModelConfig, MoeConfig
from gaudi_models.models.common import read_decoder, read_windows
from gaudi_models.models.settings import Settings


def read_config(settings: Settings) -> ModelConfig:
    settings = settings.with_defaults(num_key_value_heads=16, max_position_embeddings=32768, sliding_window=4096)
    config = read_decoder(settings)
    # Unlike Qwen2, every other layer slides, and below max_window_layers.
    limit = settings.integer("max_window_layers", 28, minimum=0)
    windows = read_windows(settings, settings.flag("use_sliding_window"), lambda i: i % 2 == 0 and i < limit)
    moe = _read_experts(settings, config.num_layers)
    return replace(config, qkv_bias=settings.flag("qkv_bias", True), windows=windows, moe=moe)


def _read_experts(settings: Settings, num_layers: int) -> MoeConfig | None:
    num_experts = settings.integer("num_experts", 60, minimum=0)
    step, dense = settings.integer("decoder_sparse_step", 1), settings.integers("mlp_only_layers")
    layers = frozenset(range(step - 1, num_layers, step)).difference(dense)
    if not (num_experts and layers):
        return None
    per_token = settings.integer("num_experts_per_tok", 4)
    if per_token > num_experts:
        raise settings.error("num_experts", f"is less than num_experts_per_tok = {per_token}")
    return MoeConfig(
        layers=layers,
        num_experts=num_experts,
        experts_per_token=per_token,
        expert_size=settings.integer("moe_intermediate_size", 1408),
        shared_expert_size=settings.integer("shared_expert_intermediate_size", 5632),
        normalize_weights=settings.flag("norm_topk_prob"),
    )
