"""One shared decoder, and a short file per family.

A family's file has `read_config`, and a `SAMPLE` of its settings: small, and away from their defaults.
"""

import contextlib
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from gaudi_models.errors import CheckpointError, LackingError
from gaudi_models.inputs.quantization import FORMATS, METHODS
from gaudi_models.inputs.settings import Settings
from gaudi_models.runtime.models import (
    deepseek_v2,
    deepseek_v3,
    gemma,
    gemma2,
    gemma3,
    gpt_oss,
    granite,
    llama,
    mistral,
    mixtral,
    phi3,
    qwen2,
    qwen2_moe,
    qwen3,
    qwen3_moe,
)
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
    "gemma3_text": gemma3,
    "phi3": phi3,
    "granite": granite,
    "gpt_oss": gpt_oss,
    "deepseek_v2": deepseek_v2,
    "deepseek_v3": deepseek_v3,
}
# Multimodal checkpoints, whose text side is one of the families.
_READERS = {name: family.read_config for name, family in FAMILIES.items()} | {"gemma3": gemma3.read_multimodal_config}

OTHER_ENGINES = (
    "`gaudi-models check` can judge it with --engine transformers, --engine openai, a plug-in engine or --recorded FILE"
)


class UnsupportedError(CheckpointError):
    """The checkpoint may be sound, and these models cannot run it."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"{cause}. This package's own models cannot run it; {OTHER_ENGINES}")


@contextlib.contextmanager
def naming_other_engines() -> Iterator[None]:
    """Tells what these models lack from what is broken, whose error stays as it is."""
    try:
        yield
    except LackingError as error:
        raise UnsupportedError(str(error)) from error


def read_config(values: Any, source: str) -> ModelConfig:
    """`values` is the content of a config.json, and `source` its name in errors."""
    settings = Settings(values, source)
    with naming_other_engines():
        config = _READERS[settings.choice("model_type", _READERS)](settings)
        if settings.has("quantization_config"):  # It is refused here, before any weights are fetched.
            declared = Settings(settings.values["quantization_config"], f"{source}, quantization_config")
            if (method := str(declared.values.get("quant_method") or "")) and method.lower() not in METHODS:
                raise declared.lacking("quant_method", f"is not supported (supported: {', '.join(FORMATS)})")
        return config
