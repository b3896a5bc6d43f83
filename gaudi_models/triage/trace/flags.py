"""What in a trace deserves a look."""

import math
from collections.abc import Iterator

from gaudi_models.triage.trace.record import PassTrace, RankTrace, TensorStats

OUTLIER_FACTOR = 100  # times the mean size
_RANGES = ((65504, "fp16's"), (448, "FP8's"), (240, "Gaudi 2's FP8"))
_MANTISSA_BITS = {"bfloat16": 7, "float16": 10, "float32": 23}


def tensor_flags(stats: TensorStats) -> list[str]:
    if "int" in stats.dtype:  # packed weights, or their order
        return []
    flags = [f"{count} {name}" for count, name in ((stats.nans, "NaN"), (stats.infs, "Inf")) if count]
    if stats.peak > OUTLIER_FACTOR * stats.mean_size > 0:
        flags.append(f"outliers, up to {stats.peak / stats.mean_size:.0f} times the mean size")
    return flags + [f"beyond {name} {limit}" for limit, name in _RANGES if stats.peak > limit][:1]


def score_flags(score: float, dtype: str) -> list[str]:
    """A softmax lives on differences of about 1, so scores must be finer than that."""
    gap = 2.0 ** (math.floor(math.log2(score)) - _MANTISSA_BITS[dtype]) if score > 0 else 0
    return (
        [f"too large for {dtype}, whose values are {gap:g} apart there: scores must stay in fp32"] if gap >= 1 else []
    )


def named_tensors(traced: PassTrace) -> Iterator[tuple[str, TensorStats]]:
    """What a pass computes, in order."""
    yield f"{traced.name}, embedding", traced.embedding
    for index, layer in enumerate(traced.layers):
        yield from ((f"{traced.name}, layer {index}, {stats.name}", stats) for stats in layer.tensors)
    yield from ((f"{traced.name}, {stats.name}", stats) for stats in traced.head)


def first_not_finite(rank: RankTrace) -> str | None:
    named = [
        *((stats.name, stats) for stats in rank.weights),
        *(each for p in rank.passes for each in named_tensors(p)),
    ]
    return next((name for name, stats in named if stats.nans or stats.infs), None)
