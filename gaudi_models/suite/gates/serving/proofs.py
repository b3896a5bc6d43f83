"""Whether the paths that a case is named for ran, by the server's own counters and usage."""

from collections.abc import Callable

from gaudi_models.base.traffic import calls_in
from gaudi_models.engines.protocol import Exchange

Proof = Callable[[Exchange], tuple[bool, str]]  # whether the path ran, and the evidence or what is missing


def _cache_hit(exchange: Exchange) -> tuple[bool, str]:
    cached = [reply.cached_tokens for replies in exchange.replies for reply in replies]
    hits = sum(filter(None, cached)) or exchange.counters.cache_hits
    if hits:
        return True, f"{hits:,} tokens"
    if exchange.profile.caches_prefixes is False:
        return False, "the server's prefix cache is off"
    return False, "neither usage nor /metrics counts one"


def _chunked_prefill(exchange: Exchange) -> tuple[bool, str]:
    if not (budget := exchange.profile.token_budget):
        return False, "no prompt was seen to be read in parts; if the server does so, give --server-token-budget"
    pairs = zip(calls_in(exchange.waves), (reply for replies in exchange.replies for reply in replies), strict=True)
    count = sum(len(call.prompt) - (reply.cached_tokens or 0) > budget for call, reply in pairs)
    return bool(count), f"{count or 'no'} {'prompts' if count > 1 else 'prompt'} over the budget of {budget:,} tokens"


def _preemption(exchange: Exchange) -> tuple[bool, str]:
    count = exchange.counters.preemptions
    return bool(count), "/metrics has no count of them" if count is None else f"{count} in /metrics"


def _used_cache(exchange: Exchange) -> tuple[bool, str]:
    cache, block = exchange.profile.cache_tokens, exchange.profile.block_size
    if not cache:
        return False, "/metrics does not tell the cache's size"
    used = sum(-(-(len(call.prompt) + call.max_new_tokens) // block) for call in calls_in(exchange.waves[:1]))
    return used > cache // block, f"{used:,} blocks used before, of {cache // block:,}"


def _batching(exchange: Exchange) -> tuple[bool, str]:
    tokens, steps = exchange.counters.new_tokens, exchange.counters.steps
    if not (tokens and steps):
        return False, "/metrics has no count of steps"
    return tokens > steps, f"{tokens:,} tokens in {steps:,} steps"


def _cancellation(exchange: Exchange) -> tuple[bool, str]:
    """A request that had gone on to its budget would have added all its tokens to the counter."""
    pairs = list(zip(calls_in(exchange.waves), (each for wave in exchange.replies for each in wave), strict=True))
    endless = [call.max_new_tokens for call, _ in pairs if call.cancelled_at and call.ignores_eos]
    if not endless or exchange.counters.new_tokens is None:
        return False, "/metrics has no count of new tokens"
    made = exchange.counters.new_tokens - sum(reply.new_tokens or 0 for call, reply in pairs if not call.cancelled_at)
    return made < sum(endless), f"{made} of {sum(endless)} tokens made"


_PATHS: dict[str, Proof] = {
    "a cache hit": _cache_hit,
    "a chunked prefill": _chunked_prefill,
    "a preemption": _preemption,
    "a scattered cache": _used_cache,
    "batching": _batching,
    "a cancellation": _cancellation,
}
_OF_WORKLOADS = {
    "blocks": ("a chunked prefill",),
    "prefixes": ("a cache hit",),
    "arrivals": ("batching", "a cancellation"),
    "preemption": ("a preemption", "a scattered cache"),
    "neighbours": ("batching",),
    "seeds": ("batching",),
    "seeds_chunked": ("a chunked prefill",),
}


def proofs_of(workload: str, exchange: Exchange) -> tuple[list[str], list[str]]:
    """Returns the words for what was proved, and for what was not."""
    found = {path: _PATHS[path](exchange) for path in _OF_WORKLOADS.get(workload, ())}
    return (
        [f"proved {path} ({evidence})" for path, (ran, evidence) in found.items() if ran],
        [f"could not prove {path} ({why})" for path, (ran, why) in found.items() if not ran],
    )
