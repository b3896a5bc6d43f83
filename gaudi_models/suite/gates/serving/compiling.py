"""The graphs that a server compiles after its warm-up. On a card, each stalls every request for seconds."""

from collections import Counter

from gaudi_models.base.traffic import Call
from gaudi_models.engines.protocol import Exchange

_NAMED = 3  # buckets


def late_compilations(exchange: Exchange) -> tuple[list[str], list[str]]:
    """Returns the problems and the notes. What vllm-gaudi never warms up is counted, and is no regression."""
    problems, held, cold = [], 0, Counter[str]()
    for index, (wave, compiled) in enumerate(zip(exchange.waves, exchange.compiled, strict=False)):
        if asked := next(filter(None, map(_never_warmed_up, wave.calls)), None):
            cold[asked] += compiled.graphs
            continue
        held += 1
        if compiled.graphs:
            buckets = f"; warm-up left out {', and '.join(compiled.buckets[:_NAMED])}" if compiled.buckets else ""
            problems.append(f"wave {index + 1}: {_graphs(compiled.graphs)} compiled after warm-up{buckets}")
    notes = [f"{held} waves compiled nothing after warm-up"] if held and not problems else []
    notes += [f"{_graphs(count)} compiled for {asked}, which warm-up lacks" for asked, count in (+cold).items()]
    return problems, notes


def _never_warmed_up(call: Call) -> str | None:
    if call.listed:
        return "log-probabilities"
    return "top_k without top_p" if call.sampling and call.sampling.top_k and call.sampling.top_p == 1 else None


def _graphs(count: int) -> str:
    return "1 graph was" if count == 1 else f"{count} graphs were"
