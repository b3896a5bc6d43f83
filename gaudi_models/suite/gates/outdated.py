"""Asking transformers whether a stored reference still describes a checkpoint. The engine has no say in it."""

from typing import Any

from gaudi_models.base.distance import distances
from gaudi_models.inputs.checkpoint import Checkpoint
from gaudi_models.suite.gates.scores import scores_hold
from gaudi_models.suite.gates.training import loss_errors
from gaudi_models.suite.reference.limits import Noises, beyond_flips
from gaudi_models.suite.reference.outputs import Workloads
from gaudi_models.suite.reference.passes import score
from gaudi_models.suite.reference.rows import ReferenceModel
from gaudi_models.suite.reference.stored import Unconfirmed
from gaudi_models.suite.reference.training import train_reference
from gaudi_models.suite.store.formats import OutputBaseline, ReferenceRow, ScoreBaseline, TrainingBaseline


def still_holds(found: Unconfirmed) -> bool:
    stored, checkpoint = found.stored, found.checkpoint
    if isinstance(stored, ScoreBaseline):
        return scores_hold(stored, checkpoint, stored.tasks, found.eval_data)
    if isinstance(stored, TrainingBaseline):
        return _curve_holds(stored, checkpoint)
    workloads = stored.workloads if isinstance(stored, OutputBaseline) else {"": stored.requests}
    reference = ReferenceModel(checkpoint, "Reference", fp8=found.fp8, adapter=found.adapter)
    return _logprobs_hold(workloads, reference, found.precision)


def _logprobs_hold(workloads: Workloads, reference_model: ReferenceModel, precision: str) -> bool:
    """One pass over the stored rows, held to the limits that an engine has in this precision."""

    def row_holds(model: Any, row: ReferenceRow, noises: Noises) -> bool:
        logprobs = score(model, row.prompt_token_ids, row.token_ids)[0]
        found = [step[list(top)].tolist() for step, top in zip(logprobs, row.top_logprobs, strict=True)]
        errors = distances([list(top.values()) for top in row.top_logprobs], found, precision)
        errors, limits = beyond_flips(errors.tolist(), row.noise[precision], precision), noises.limits(row)
        return bool(errors.max() <= limits.step and errors.mean() <= limits.mean)

    def all_hold(groups: list[list[ReferenceRow]], model: Any) -> bool:
        pooled = ((rows, Noises(rows, precision)) for rows in groups if rows)
        return all(row_holds(model, row, noises) for rows, noises in pooled for row in rows)

    groups = [[row for request in requests for row in request.rows] for requests in workloads.values()]
    return all(reference_model.run("checking the stored reference", all_hold, [groups]))


def _curve_holds(stored: TrainingBaseline, checkpoint: Checkpoint) -> bool:
    losses = train_reference(checkpoint, stored.recipe, precisions=[]).curve.losses
    return all(each.error <= each.limit for each in loss_errors(losses, stored.curve, "float32"))
