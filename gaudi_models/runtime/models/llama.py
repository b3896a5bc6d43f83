from dataclasses import replace

from gaudi_models.inputs.settings import Settings
from gaudi_models.runtime.models.common import read_decoder
from gaudi_models.runtime.models.config import ModelConfig

SAMPLE = {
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
}


def read_config(settings: Settings) -> ModelConfig:
    config = read_decoder(settings.with_defaults(max_position_embeddings=2048))
    bias = settings.flag("attention_bias")
    return replace(config, qkv_bias=bias, output_bias=bias, mlp_bias=settings.flag("mlp_bias"))
