"""What the decoders of all formats share."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from gaudi_models.errors import CheckpointError
from gaudi_models.inputs.checkpoint import Checkpoint, open_tensors


class Encoded(NamedTuple):
    """One plain weight, and the stored tensors that it replaces."""

    name: str
    parts: tuple[str, ...]  # Those that the checkpoint lacks are passed over.
    size: int  # in bytes, once decoded
    decode: Callable[[], Tensor]


def whole(checkpoint: Checkpoint, name: str) -> Tensor:
    """Reads a tensor that may have no axes, as a single scale has none."""
    if name not in checkpoint.tensor_files:
        raise CheckpointError(f"{checkpoint.folder}: the tensor {name} is missing")
    return open_tensors(checkpoint.tensor_files[name]).get_tensor(name)
