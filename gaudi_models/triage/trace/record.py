"""A trace, and its file."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import Field, FiniteFloat

from gaudi_models.base.records import read_record, write_record

_FORMAT, _VERSION = "gaudi-models/trace", 1
SKETCH_SIZE = 16


@dataclass(frozen=True)
class TensorStats:
    """The figures are those of its finite values."""

    name: str
    device: str
    shape: list[int]
    dtype: str
    min: FiniteFloat
    max: FiniteFloat
    std: FiniteFloat
    mean_size: FiniteFloat
    nans: int
    infs: int
    # A few signed sums, from which the distance between two tensors can be estimated.
    sketch: Annotated[list[FiniteFloat], Field(min_length=SKETCH_SIZE, max_length=SKETCH_SIZE)]

    @property
    def peak(self) -> float:
        return max(-self.min, self.max)


@dataclass(frozen=True)
class Norm:
    weight: TensorStats
    eps: float


@dataclass(frozen=True)
class AttentionFacts:
    mask: str
    cache_length: int  # slots that hold padding or tokens; 0 with no cache
    cache_capacity: int
    largest_score: float


@dataclass(frozen=True)
class LayerTrace:
    norms: list[Norm]
    attention: AttentionFacts
    tensors: list[TensorStats]  # in the order of their making


@dataclass(frozen=True)
class PassTrace:
    name: str
    token_ids: list[list[int]]  # as the model got them, padding aside
    embedding: TensorStats
    layers: list[LayerTrace]
    final_norm: Norm
    head: list[TensorStats]  # the final norm's output, and the logits


@dataclass(frozen=True)
class Costs:
    """Of a run with no tracing."""

    load_seconds: float
    prefill_seconds: float
    decode_seconds: float | None  # per step
    allocated_bytes: int
    peak_bytes: int


@dataclass(frozen=True)
class RankTrace:
    device: str
    weights: list[TensorStats]
    passes: list[PassTrace]
    costs: Costs


@dataclass(frozen=True)
class Trace:
    model: str
    fingerprint: str
    dtype: str
    options: dict[str, str]
    software: dict[str, str]
    ranks: Annotated[list[RankTrace], Field(min_length=1)]


def read_trace(path: Path) -> Trace:
    return read_record(path, Trace, _FORMAT, _VERSION)


def write_trace(path: Path, trace: Trace) -> None:
    write_record(path, trace, _FORMAT, _VERSION)
