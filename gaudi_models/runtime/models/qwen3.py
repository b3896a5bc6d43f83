from dataclasses import replace

from gaudi_models.inputs.settings import Settings
from gaudi_models.runtime.models.common import read_decoder, read_windows
from gaudi_models.runtime.models.config import ModelConfig

SAMPLE = {
    "num_key_value_heads": 2,
    "head_dim": 16,
    "attention_bias": True,
    "use_sliding_window": True,
    "sliding_window": 28,
    "max_window_layers": 1,
    "tie_word_embeddings": True,
    "rope_theta": 40000.0,
}


def read_config(settings: Settings) -> ModelConfig:
    settings = settings.with_defaults(
        num_key_value_heads=32, head_dim=128, max_position_embeddings=32768, sliding_window=4096
    )
    full_layers = settings.integer("max_window_layers", 28, minimum=0)
    windows = read_windows(settings, settings.flag("use_sliding_window"), lambda layer: layer >= full_layers)
    bias = settings.flag("attention_bias")
    return replace(read_decoder(settings), windows=windows, qkv_bias=bias, output_bias=bias, head_norms=True)
