from dataclasses import replace

from gaudi_models.inputs.settings import Settings
from gaudi_models.runtime.models.common import read_decoder, read_experts, read_windows
from gaudi_models.runtime.models.config import Clamp, ModelConfig
from gaudi_models.runtime.models.rope_settings import rope_settings

SAMPLE = {
    "num_key_value_heads": 2,
    "head_dim": 16,
    "intermediate_size": 44,
    "num_local_experts": 6,
    "num_experts_per_tok": 2,
    "swiglu_limit": 1.5,  # low enough that ordinary activations meet it
    "router_aux_loss_coef": 0.04,
    "sliding_window": 26,
    "rope_theta": 8000.0,
}
_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


def read_config(settings: Settings) -> ModelConfig:
    settings = settings.with_defaults(
        num_key_value_heads=8,
        head_dim=64,
        max_position_embeddings=131072,
        rms_norm_eps=1e-5,
        rope_theta=150000.0,
        sliding_window=128,
        num_experts=128,
        num_experts_per_tok=4,
    )
    if not rope_settings(settings).values:
        settings = settings.with_values(rope_parameters=_YARN)
    clamp = Clamp(settings.number("swiglu_limit", 7), settings.number("swiglu_alpha", 1.702))
    moe, bias = read_experts(settings, "intermediate_size", True), settings.flag("attention_bias", True)
    return replace(
        read_decoder(settings.with_values(hidden_act=None)),  # The experts' activation is their own.
        windows=read_windows(settings, True, lambda layer: layer % 2 == 0),
        qkv_bias=bias,
        output_bias=bias,
        sinks=True,
        moe=moe and replace(moe, clamp=clamp),
    )
