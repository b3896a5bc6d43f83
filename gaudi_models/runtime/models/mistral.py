from dataclasses import replace

from gaudi_models.inputs.settings import Settings
from gaudi_models.runtime.models.common import read_decoder, read_windows
from gaudi_models.runtime.models.config import ModelConfig

SAMPLE = {
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 256,  # so that a prompt can run past it
    "sliding_window": 40,
    "rope_theta": 20000.0,
    "rope_scaling": {"type": "linear", "factor": 2.0},
}


def read_config(settings: Settings) -> ModelConfig:
    settings = settings.with_defaults(num_key_value_heads=8, max_position_embeddings=131072, sliding_window=4096)
    return replace(read_decoder(settings), windows=read_windows(settings, True, lambda layer: True))
