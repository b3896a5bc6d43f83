"""A figure for each likely token of each step, in one byte: the upper half of a float16.

Each keeps its sign and its size to within an eighth. That serves for a direction, and keeps a baseline small.
"""

import base64
from typing import Annotated

import numpy
from numpy.typing import ArrayLike, NDArray
from pydantic import BeforeValidator, PlainSerializer

_LARGEST = 2.0**15

Table = Annotated[
    bytes,
    BeforeValidator(lambda value: base64.b64decode(value, validate=True) if isinstance(value, str) else value),
    PlainSerializer(lambda value: base64.b64encode(value).decode()),
]


def packed(figures: ArrayLike) -> bytes:
    """Takes [steps, tokens]. Each step loses its mean, since what all log-probabilities share has no direction."""
    values = numpy.nan_to_num(numpy.asarray(figures, numpy.float64), posinf=0, neginf=0)
    halves = (values - values.mean(-1, keepdims=True)).clip(-_LARGEST, _LARGEST).astype(numpy.float16)
    return ((halves.view(numpy.uint16) + 0x80) >> 8).astype(numpy.uint8).tobytes()


def unpacked(table: bytes, tokens: int) -> NDArray[numpy.float32]:
    """Returns [steps, tokens]."""
    halves = numpy.frombuffer(table, numpy.uint8).astype(numpy.uint16) << 8
    return halves.view(numpy.float16).astype(numpy.float32).reshape(-1, tokens)
