"""A trace in words. A line that starts with `!` is flagged."""

from collections.abc import Iterator

from gaudi_models.triage.trace.flags import first_not_finite, score_flags, tensor_flags
from gaudi_models.triage.trace.record import Costs, Norm, PassTrace, RankTrace, TensorStats

_WEIGHT_NAME_WIDTH, _NAME_WIDTH = 52, 28
_TOKENS_SHOWN = 12


def weight_line(stats: TensorStats) -> str:
    return _tensor_line(stats, stats.name, _WEIGHT_NAME_WIDTH)


def pass_lines(traced: PassTrace, dtype: str) -> Iterator[str]:
    first = traced.token_ids[0]
    shown = f"{'..., ' if len(first) > _TOKENS_SHOWN else ''}{', '.join(map(str, first[-_TOKENS_SHOWN:]))}"
    yield f"\n{traced.name.capitalize()}: rows of {[len(row) for row in traced.token_ids]} tokens, the first [{shown}]"
    yield _tensor_line(traced.embedding, "embedding")
    for index, layer in enumerate(traced.layers):
        facts = layer.attention
        cache = f"{facts.cache_length} of {facts.cache_capacity} slots" if facts.cache_capacity else "none"
        yield f"  layer {index}"
        yield from (_norm_line(norm, f"  {norm.weight.name}") for norm in layer.norms)
        yield _line("  mask", facts.mask)
        yield _line("  cache", cache)
        yield _line("  largest attention score", f"{facts.largest_score:.5g}", score_flags(facts.largest_score, dtype))
        yield from (_tensor_line(stats, f"  {stats.name}") for stats in layer.tensors)
    yield _norm_line(traced.final_norm, "final norm's weight")
    yield from (_tensor_line(stats, stats.name) for stats in traced.head)


def costs_line(costs: Costs) -> str:
    decode = "" if costs.decode_seconds is None else f", a decode step {1000 * costs.decode_seconds:.1f} ms"
    return (
        f"load {costs.load_seconds:.2f} s; untraced and without graphs, prefill {1000 * costs.prefill_seconds:.1f} ms"
        f"{decode}; memory {costs.allocated_bytes / 2**30:.2f} GB, at most {costs.peak_bytes / 2**30:.2f} GB"
    )


def rank_lines(rank: RankTrace, dtype: str) -> list[str]:
    return [*map(weight_line, rank.weights), *(line for each in rank.passes for line in pass_lines(each, dtype))]


def closing_line(rank: RankTrace, dtype: str) -> str:
    flagged, broken = sum(line.startswith("!") for line in rank_lines(rank, dtype)), first_not_finite(rank)
    return f"{flagged} lines flagged; " + (f"the first NaN or Inf is in {broken}" if broken else "no NaN or Inf")


def _norm_line(norm: Norm, label: str) -> str:
    return _tensor_line(norm.weight, label, more=f"  eps {norm.eps:g}")


def _tensor_line(stats: TensorStats, label: str, width: int = _NAME_WIDTH, more: str = "") -> str:
    figures = f"min {stats.min:<10.4g} max {stats.max:<10.4g} std {stats.std:<9.4g}"
    text = f"{stats.device:<6} {stats.shape!s:<16} {stats.dtype:<8} {figures}{more}"
    return _line(label, text, tensor_flags(stats), width)


def _line(label: str, text: str, flags: list[str] | None = None, width: int = _NAME_WIDTH) -> str:
    return f"{'!' if flags else ' '} {label:<{width}} {text}{'  <- ' + '; '.join(flags) if flags else ''}".rstrip()
