"""The points at which an engine is compared with the reference, in the order of a pass."""

import enum
from typing import NamedTuple


class Spread(enum.Enum):
    """How several ranks hold a tensor."""

    WHOLE = enum.auto()
    SLICED = enum.auto()  # along its last axis, in rank order
    KV_HEADS = enum.auto()  # sliced, and ranks may share a head
    SUMMED = enum.auto()
    UNKNOWN = enum.auto()  # whole or summed; a slice is not recorded, since its columns are not known


class Point(NamedTuple):
    layer: int  # -1 before the first layer, and the number of layers after the last
    operation: str


class Place(NamedTuple):
    layer: int | None  # None: outside the layers
    operation: str  # It is empty if no place can be named.
    facts: list[str]


EMBEDDING, FINAL_NORM, HEAD = "embedding", "final norm", "lm_head"
Q_PROJ, K_PROJ, V_PROJ = "q_proj", "k_proj", "v_proj"
Q_NORM, K_NORM = "q_norm", "k_norm"
ROTATED_QUERIES, ROTATED_KEYS = "RoPE on the queries", "RoPE on the keys"
CACHED_KEYS, CACHED_VALUES = "cached keys", "cached values"
ROUTER, ROUTING, ROUTED_EXPERTS = "router", "routing weights", "routed experts"
ATTENTION = "attention"
# What ATTENTION turns out to be, once its weights have been read out.
MASK, SCORES, WEIGHTED_VALUES = "attention mask", "attention scores", "attention's sum of values"

SPREADS = {
    EMBEDDING: Spread.WHOLE,
    "input norm": Spread.WHOLE,
    Q_PROJ: Spread.SLICED,
    K_PROJ: Spread.KV_HEADS,
    V_PROJ: Spread.KV_HEADS,
    Q_NORM: Spread.SLICED,
    K_NORM: Spread.KV_HEADS,
    ROTATED_QUERIES: Spread.SLICED,
    ROTATED_KEYS: Spread.KV_HEADS,
    CACHED_KEYS: Spread.KV_HEADS,
    CACHED_VALUES: Spread.KV_HEADS,
    ATTENTION: Spread.SLICED,
    "o_proj": Spread.WHOLE,  # after its sum over the ranks
    "norm of o_proj": Spread.WHOLE,
    "residual after attention": Spread.WHOLE,
    "post-attention norm": Spread.WHOLE,
    "gate_proj": Spread.SLICED,
    "up_proj": Spread.SLICED,
    "activation": Spread.SLICED,
    ROUTER: Spread.WHOLE,
    ROUTING: Spread.WHOLE,
    ROUTED_EXPERTS: Spread.SUMMED,
    "shared expert": Spread.SUMMED,
    "MLP output": Spread.WHOLE,  # likewise
    "norm of the MLP output": Spread.WHOLE,
    "residual after MLP": Spread.WHOLE,
    FINAL_NORM: Spread.WHOLE,
    HEAD: Spread.SLICED,
}


def usual_points(layers: int) -> dict[Point, Spread]:
    """Returns every point that a model with the usual names may have, in the order of a pass."""
    return {Point(layer, name): spread for layer in range(-1, layers + 1) for name, spread in SPREADS.items()}
