"""One shared decoder, and a short file per family.

A family's file has `read_config`, and a `SAMPLE` of its settings: small, and away from their defaults.
"""

import contextlib
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from gaudi_models.errors import CheckpointError, LackingError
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
        return FAMILIES[settings.choice("model_type", FAMILIES)].read_config(settings)
