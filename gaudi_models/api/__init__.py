"""The Python API: a model that reads as one of transformers' does."""

import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gaudi_models.api.model import CausalLM


def from_pretrained(name_or_path: str | os.PathLike[str], **keywords: Any) -> "CausalLM":
    """Loads a decoder from a folder or the hub, in eval mode. docs/running-our-models.md has the keywords."""
    from gaudi_models.api.opening import open_model

    return open_model(os.fspath(name_or_path), keywords)
