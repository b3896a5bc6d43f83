from dataclasses import replace

from gaudi_models.config import ModelConfig
from gaudi_models.models.common import read_decoder, read_windows
from gaudi_models.models.settings import Settings


def read_config(settings: Settings) -> ModelConfig:
    settings = settings.with_defaults(num_key_value_heads=32, max_position_embeddings=32768, sliding_window=4096)
    full_layers = settings.integer("max_window_layers", 28, minimum=0)
    windows = read_windows(settings, settings.flag("use_sliding_window"), lambda layer: layer >= full_layers)
    return replace(read_decoder(settings), qkv_bias=True, windows=windows)
