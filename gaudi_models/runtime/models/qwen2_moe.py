from dataclasses import replace

from gaudi_models.inputs.settings import Settings
from gaudi_models.runtime.models.common import read_decoder, read_experts, read_windows
from gaudi_models.runtime.models.config import ModelConfig

SAMPLE = {
    "num_hidden_layers": 3,
    "num_key_value_heads": 4,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 36,
    "shared_expert_intermediate_size": 76,
    "mlp_only_layers": [0],
    "norm_topk_prob": False,
    "rope_theta": 1e7,
}


def read_config(settings: Settings) -> ModelConfig:
    settings = settings.with_defaults(
        num_key_value_heads=16,
        max_position_embeddings=32768,
        sliding_window=4096,
        num_experts=60,
        num_experts_per_tok=4,
        moe_intermediate_size=1408,
    )
    config = read_decoder(settings)
    # Unlike Qwen2, every other layer slides, and below max_window_layers.
    limit = settings.integer("max_window_layers", 28, minimum=0)
    windows = read_windows(settings, settings.flag("use_sliding_window"), lambda i: i % 2 == 0 and i < limit)
    if moe := read_experts(settings, "moe_intermediate_size", settings.flag("norm_topk_prob")):
        moe = replace(moe, shared_expert_size=settings.integer("shared_expert_intermediate_size", 5632))
    return replace(config, qkv_bias=settings.flag("qkv_bias", True), windows=windows, moe=moe)
