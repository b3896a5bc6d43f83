"""The counts that decide speed. Unlike time, they are the same on a busy machine."""

from collections.abc import Sequence

from gaudi_models.base.buckets import plan_shapes, round_up
from gaudi_models.base.options import RunOptions
from gaudi_models.base.request import ContrastiveSearch, Request
from gaudi_models.engines.measures import Traffic
from gaudi_models.engines.protocol import Observation
from gaudi_models.suite.evidence import COUNTS, Evidence
from gaudi_models.suite.results import Outcome, Status

UNCOUNTED = "compilations after warm-up were not measured, since the card counts only graphs and compiled regions"
_WAITS = 2  # for the first token, and for the finished rows
_STEPS_BETWEEN_STOP_CHECKS = 8
_LAUNCHES_AROUND_A_GRAPH = 3  # its inputs, the choice of token, and the prefill's share
_LAUNCHES_AROUND_REGIONS = 48  # positions, angles, masks, the embedding and the choice of token run op by op


def judge_counts(
    request: Request, observation: Observation, options: RunOptions, world_size: int, num_layers: int, widest: int
) -> list[str]:
    """What a request after warm-up did too much of. `widest` is the prompt width that was warmed up."""
    if (counts := observation.counts) is None:
        return []
    plan, width = plan_shapes(request, options), request.prompt_width
    passes = observation.steps + isinstance(request.search, ContrastiveSearch)  # which tries before it chooses
    capacities = {plan.capacity(used) for used in range(width, width + passes)}
    # Attention and MLP in each layer, the embedding and the logits; when sampling, the token too.
    parts = max(options.batch_split, options.decode_batch_split)
    per_token = (parts + 1) * num_layers + 2 + (request.sampling is not None) if world_size > 1 else 0
    prefill = round_up(width, options.bucket_size) if options.bucket_size else widest
    # With no cache, every step runs the whole text again.
    positions = prefill + passes - 1 if options.use_kv_cache else counts.positions
    stop_checks = observation.steps // _STEPS_BETWEEN_STOP_CHECKS if request.stop_token_ids else 0
    # transformers' processors read each step's scores and tokens, and a beam's parents.
    on_the_host = 3 * passes if request.penalties and request.penalties.processors else 0
    budgets = (
        ("graphs captured or compiled after warm-up", counts.graphs, 0),
        ("shapes compiled after warm-up", counts.compiled_shapes or 0, 0),
        ("cache allocations", counts.cache_allocations, 0 if options.reuse_cache else len(capacities)),
        ("collectives per token", counts.collectives / (passes + counts.rereads), per_token),
        ("rows read anew", counts.rereads, len(request.running_prompts)),
        ("positions run through the model", counts.positions, positions),
        ("waits for the card", counts.waits, _WAITS + stop_checks + on_the_host),
    )
    on_the_cpu = f"these ops fell back from the card to the CPU: {', '.join(counts.fallbacks)}"
    return ([on_the_cpu] if counts.fallbacks else []) + _over(budgets)


def _over(budgets: Sequence[tuple[str, float, int]]) -> list[str]:
    return [f"{what}: {found:g}, over the limit of {limit}" for what, found, limit in budgets if found > limit]


def judge_traffic(traffic: Traffic, options: RunOptions, num_layers: int) -> Outcome:
    """Stands in for the throughput gate on the emulator, whose timings would be the CPU's."""
    per_token = 1 + _LAUNCHES_AROUND_A_GRAPH if options.graphs else num_layers + 1 + _LAUNCHES_AROUND_REGIONS
    budgets = (
        ("shapes compiled after warm-up", traffic.compilations, 0),
        ("launches per token", round(traffic.launches / traffic.steps, 1), per_token),
        ("waits for the card per request", traffic.waits, _WAITS),
    )
    over = _over(budgets)
    figures = "; ".join(f"{what} {found:g} (limit {limit})" for what, found, limit in budgets)
    details = f"counted, not timed, on {traffic.device}"
    if over:
        return Outcome(Status.REGRESSION, over[0], f"{figures}\n{details}", Evidence(traffic.device, [COUNTS]))
    return Outcome(Status.PASS, figures, details, Evidence(traffic.device))
