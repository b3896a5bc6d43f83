from dataclasses import replace

from gaudi_models.config import ModelConfig
from gaudi_models.models.common import read_decoder
from gaudi_models.models.settings import Settings


def read_config(settings: Settings) -> ModelConfig:
    config = read_decoder(settings.with_defaults(max_position_embeddings=2048))
    bias = settings.flag("attention_bias")
    return replace(config, qkv_bias=bias, output_bias=bias, mlp_bias=settings.flag("mlp_bias"))
