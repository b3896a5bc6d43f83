"""One shared decoder, and a short file per family.

A family's file has `read_config`, and a `SAMPLE` of its settings: small, and away from their defaults.
"""

from types import ModuleType
from typing import Any

from gaudi_models.inputs.settings import Settings
from gaudi_models.runtime.models import gemma, gemma2, llama, mistral, mixtral, qwen2, qwen2_moe, qwen3, qwen3_moe
from gaudi_models.runtime.models.config import ModelConfig

# By model_type.
FAMILIES: dict[str, ModuleType] = {
    "llama": llama,
    "mistral": mistral,
    "qwen2": qwen2,
    "qwen2_moe": qwen2_moe,
    "gemma": gemma,
    "qwen3": qwen3,
    "qwen3_moe": qwen3_moe,
    "mixtral": mixtral,
    "gemma2": gemma2,
}


def read_config(values: Any, source: str) -> ModelConfig:
    """`values` is the content of a config.json, and `source` its name in errors."""
    settings = Settings(values, source)
    return FAMILIES[settings.choice("model_type", FAMILIES)].read_config(settings)
