"""The graphs that a server compiles after its warm-up. On a card, each stalls every request for seconds."""

from gaudi_models.engines.protocol import Exchange

_NAMED = 3  # buckets


def late_compilations(exchange: Exchange) -> tuple[list[str], list[str]]:
    """Returns the problems and the notes. vllm-gaudi warms up no log-probabilities, so only waves without count."""
    problems, notes, plain = [], [], 0
    for index, (wave, compiled) in enumerate(zip(exchange.waves, exchange.compiled, strict=False)):
        if any(call.listed for call in wave.calls):
            continue
        plain += 1
        if compiled.graphs:
            buckets = f"; warm-up left out {', and '.join(compiled.buckets[:_NAMED])}" if compiled.buckets else ""
            graphs = f"{compiled.graphs} {'graph was' if compiled.graphs == 1 else 'graphs were'}"
            problems.append(f"wave {index + 1}: {graphs} compiled after warm-up{buckets}")
    if plain and not problems:
        notes.append(f"{plain} waves compiled nothing after warm-up")
    return problems, notes
