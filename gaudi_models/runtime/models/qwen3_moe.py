from dataclasses import replace

from gaudi_models.inputs.settings import Settings
from gaudi_models.runtime.models.common import read_decoder, read_experts, read_windows
from gaudi_models.runtime.models.config import ModelConfig

SAMPLE = {
    "num_key_value_heads": 4,
    "head_dim": 16,
    "num_experts": 6,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 44,
    "decoder_sparse_step": 2,
    "norm_topk_prob": True,
    "router_aux_loss_coef": 0.05,
    "rope_theta": 60000.0,
}


def read_config(settings: Settings) -> ModelConfig:
    settings = settings.with_defaults(
        num_key_value_heads=4,
        max_position_embeddings=32768,
        sliding_window=4096,
        num_experts=128,
        num_experts_per_tok=8,
        moe_intermediate_size=768,
    )
    bias = settings.flag("attention_bias")
    return replace(
        read_decoder(settings),
        windows=read_windows(settings, settings.flag("use_sliding_window"), lambda layer: True),
        qkv_bias=bias,
        output_bias=bias,
        head_norms=True,
        moe=read_experts(settings, "moe_intermediate_size", settings.flag("norm_topk_prob")),
    )
