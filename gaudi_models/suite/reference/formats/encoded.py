"""What each format's decoder returns."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor


class Encoded(NamedTuple):
    """One plain weight, and the stored tensors that it replaces."""

    name: str
    parts: tuple[str, ...]  # Those that the checkpoint lacks are passed over.
    size: int  # in bytes, once decoded
    decode: Callable[[], Tensor]
