from dataclasses import replace

from gaudi_models.inputs.settings import Settings
from gaudi_models.runtime.models.common import read_decoder, read_experts, read_windows
from gaudi_models.runtime.models.config import ModelConfig

SAMPLE = {
    "num_key_value_heads": 2,
    "intermediate_size": 52,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "router_aux_loss_coef": 0.02,
    "sliding_window": 48,
    "rope_theta": 7000.0,
}
_SPELLINGS = (("block_sparse_moe", "mlp"), ("w1", "gate_proj"), ("w3", "up_proj"), ("w2", "down_proj"))


def read_config(settings: Settings) -> ModelConfig:
    settings = settings.with_defaults(
        num_key_value_heads=8,
        max_position_embeddings=131072,
        rms_norm_eps=1e-5,
        rope_theta=1e6,
        num_experts=8,
        num_experts_per_tok=2,
    )
    return replace(
        read_decoder(settings),
        windows=read_windows(settings, True, lambda layer: True),
        moe=read_experts(settings, "intermediate_size", normalize_weights=True),
        spellings=_SPELLINGS,
    )
