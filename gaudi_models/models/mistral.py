from dataclasses import replace

from gaudi_models.config import ModelConfig
from gaudi_models.models.common import read_decoder, read_windows
from gaudi_models.models.settings import Settings


def read_config(settings: Settings) -> ModelConfig:
    settings = settings.with_defaults(num_key_value_heads=8, max_position_embeddings=131072, sliding_window=4096)
    return replace(read_decoder(settings), windows=read_windows(settings, True, lambda layer: True))
