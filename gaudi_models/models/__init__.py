"""One shared decoder, and a short file per family that reads its config."""

from collections.abc import Callable
from typing import Any

from gaudi_models.config import ModelConfig
from gaudi_models.models import gemma, llama, mistral, qwen2, qwen2_moe
from gaudi_models.models.settings import Settings

FAMILIES: dict[str, Callable[[Settings], ModelConfig]] = {
    "llama": llama.read_config,
    "mistral": mistral.read_config,
    "qwen2": qwen2.read_config,
    "qwen2_moe": qwen2_moe.read_config,
    "gemma": gemma.read_config,
}


def read_config(values: Any, source: str) -> ModelConfig:
    """`values` is the content of a config.json, and `source` its name in errors."""
    settings = Settings(values, source)
    return FAMILIES[settings.choice("model_type", FAMILIES)](settings)
