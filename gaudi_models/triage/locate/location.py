"""Where a fault was found."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class LayerError:
    """That of the layer's operation which is furthest from the reference, for its limit."""

    layer: int
    operation: str
    error: float
    limit: float


@dataclass(frozen=True)
class Departure:
    layer: int | None  # None: before the first layer, or after the last
    operation: str
    phase: str  # "prefill" or "decode"
    ranks: list[int]  # empty: in their sum


@dataclass(frozen=True)
class Location:
    summary: str
    departure: Departure | None = None
    by_layer: list[LayerError] = field(default_factory=list)
    vanishes: bool = False  # under tracing
