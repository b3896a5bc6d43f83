from dataclasses import replace

from gaudi_models.inputs.settings import Settings
from gaudi_models.runtime.models import llama
from gaudi_models.runtime.models.config import ModelConfig

SAMPLE = {
    "num_key_value_heads": 2,
    "embedding_multiplier": 6.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.4,
    "logits_scaling": 0.8,
    "tie_word_embeddings": True,
    "rope_theta": 30000.0,
}


def read_config(settings: Settings) -> ModelConfig:
    return replace(
        llama.read_config(settings),
        input_scale=settings.number("embedding_multiplier", 1),
        attention_scale=settings.number("attention_multiplier", 1),
        residual_scale=settings.number("residual_multiplier", 1),
        logit_scale=1 / settings.number("logits_scaling", 1),
    )
