"""The counts that decide speed. Unlike time, they are the same on a busy machine."""

from gaudi_models.buckets import plan_shapes
from gaudi_models.engines.protocol import Observation
from gaudi_models.options import Request, RunOptions


def judge_counts(
    request: Request, observation: Observation, options: RunOptions, world_size: int, num_layers: int
) -> list[str]:
    """What a request after warm-up did too much of."""
    plan, width = plan_shapes(request, options), request.prompt_width
    capacities = {plan.capacity(used) for used in range(width, width + observation.steps)}
    # Attention and MLP in each layer, the embedding and the logits; when sampling, the token too.
    per_token = 2 * num_layers + 2 + (request.sampling is not None) if world_size > 1 else 0
    counts = observation.counts
    budgets = (
        ("graphs captured or compiled after warm-up", counts.graphs, 0),
        ("cache allocations", counts.cache_allocations, 0 if options.reuse_cache else len(capacities)),
        ("collectives per token", counts.collectives / observation.steps, per_token),
    )
    return [f"{what}: {found:g}, over the limit of {limit}" for what, found, limit in budgets if found > limit]
