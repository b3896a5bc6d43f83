from dataclasses import replace

from gaudi_models.inputs.settings import Settings
from gaudi_models.runtime.models.common import read_decoder, read_windows
from gaudi_models.runtime.models.config import ModelConfig

SAMPLE = {
    "num_key_value_heads": 8,
    "use_sliding_window": True,
    "sliding_window": 24,
    "max_window_layers": 1,
    "tie_word_embeddings": True,
    "rope_theta": 1e7,
    "rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8192},
}


def read_config(settings: Settings) -> ModelConfig:
    settings = settings.with_defaults(num_key_value_heads=32, max_position_embeddings=32768, sliding_window=4096)
    full_layers = settings.integer("max_window_layers", 28, minimum=0)
    windows = read_windows(settings, settings.flag("use_sliding_window"), lambda layer: layer >= full_layers)
    return replace(read_decoder(settings), qkv_bias=True, windows=windows)
