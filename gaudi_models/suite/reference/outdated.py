"""Asking transformers whether a stored reference still describes a checkpoint. The engine has no say in it."""

from collections.abc import Mapping, Sequence
from typing import Any

from gaudi_models.checkpoint import Checkpoint
from gaudi_models.generation.text import load_tokenizer
from gaudi_models.suite.baseline import ReferenceRequest, ReferenceRow
from gaudi_models.suite.distance import beyond_routing, distances
from gaudi_models.suite.gates.outputs import ROUTING_FACTOR, limits_for
from gaudi_models.suite.gates.training import TrainingBaseline, loss_errors
from gaudi_models.suite.reference.outputs import rendered
from gaudi_models.suite.reference.passes import score
from gaudi_models.suite.reference.rows import Sweeps
from gaudi_models.suite.reference.training import train_reference

Workloads = Mapping[str, Sequence[ReferenceRequest]]


def prompts_hold(workloads: Workloads, checkpoint: Checkpoint) -> bool:
    """Whether the chat template and the tokenizer still give the stored prompts."""
    if not (chats := [request for requests in workloads.values() for request in requests if request.conversations]):
        return True
    tokenizer = load_tokenizer(checkpoint)
    return bool(tokenizer.chat_template) and all(
        rendered(tokenizer, request.conversations) == [row.prompt_token_ids for row in request.rows]
        for request in chats
    )


def logprobs_hold(workloads: Workloads, sweeps: Sweeps, precision: str) -> bool:
    """One pass over the stored rows, held to the limits that an engine has in this precision."""

    def row_holds(model: Any, row: ReferenceRow, workload: list[ReferenceRow]) -> bool:
        logprobs = score(model, row.prompt_token_ids, row.token_ids)[0]
        found = [step[list(top)].tolist() for step, top in zip(logprobs, row.top_logprobs, strict=True)]
        errors = distances([list(top.values()) for top in row.top_logprobs], found, precision)
        routing = [ROUTING_FACTOR * each for each in row.noise[precision].routing or [0.0]]
        errors, limits = beyond_routing(errors, routing, precision), limits_for(row, workload, precision)
        return bool(errors.max() <= limits.step and errors.mean() <= limits.mean)

    def all_hold(groups: list[list[ReferenceRow]], model: Any) -> bool:
        return all(row_holds(model, row, rows) for rows in groups for row in rows)

    groups = [[row for request in requests for row in request.rows] for requests in workloads.values()]
    return all(sweeps.run("checking the stored reference", all_hold, [groups]))


def curve_holds(stored: TrainingBaseline, checkpoint: Checkpoint) -> bool:
    losses = train_reference(checkpoint, stored.recipe, precisions=[]).curve.losses
    return all(each.error <= each.limit for each in loss_errors(losses, stored.curve, "float32"))
