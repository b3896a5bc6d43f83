"""Judging an evaluation whose tasks the user chose, as far as a stored reference holds its questions."""

from dataclasses import replace
from typing import Any

from gaudi_models.checkpoint import Checkpoint
from gaudi_models.errors import GaudiModelsError
from gaudi_models.fingerprint import is_partial
from gaudi_models.options import RunOptions
from gaudi_models.suite.evidence import Evidence, Judged
from gaudi_models.suite.gates.scores import Answers, ScoreBaseline, answers_from, counted, judge_scores, shared_with
from gaudi_models.suite.outcome import Outcome, Status
from gaudi_models.suite.reference import blamed_on_the_reference
from gaudi_models.suite.store import BaselineStore

_RECORD = "`gaudi-models baselines record --gate lm-eval --model M` records one"


def judge_evaluation(
    store: BaselineStore, checkpoint: Checkpoint, options: RunOptions, samples: dict[str, Any], data_folder: str | None
) -> Outcome:
    """`samples` are those of lm-eval's results."""
    answers = answers_from(samples)
    rows, steps = counted(answers)

    def only_scored(reason: str) -> Outcome:
        judged = Judged(rows_left=rows, steps_left=steps, reasons=[reason])
        return Outcome(Status.NOT_RUN, "the lm-eval gate", evidence=Evidence(judged=judged))

    if options.adapter:
        return only_scored("the stored references are of models without adapters")
    if options.quantizes:
        return only_scored("FP8 moves the scores, and `gaudi-models signoff` pairs them with bf16's")
    if not (stored := store.find(ScoreBaseline, checkpoint)):
        return only_scored(
            f"{store.folder} holds no reference for this checkpoint, which is new or has changed; {_RECORD}"
        )
    shared = shared_with(stored, answers)
    lacking = ", ".join(task for task, each in answers.items() if len(shared.get(task, [])) < len(each))
    reasons = [f"the reference lacks questions of {lacking}"] if lacking else []
    if not shared:
        return only_scored(f"the reference holds none of these questions of {lacking}")
    outcome = judge_scores(stored, shared, options.precision)
    if outcome.status is Status.REGRESSION and is_partial(stored.origin.fingerprint):
        try:
            if not _holds(stored, checkpoint, shared, data_folder):
                return only_scored(f"the checkpoint has changed since its reference was recorded; {_RECORD} anew")
        except GaudiModelsError as error:  # a regression outranks trouble
            reasons.append(f"the stored reference was not confirmed, since {error}")
    held = outcome.evidence.judged
    judged = Judged(held.rows, held.steps, rows - held.rows, steps - held.steps, held.reasons + reasons)
    return replace(outcome, evidence=replace(outcome.evidence, judged=judged))


def _holds(stored: ScoreBaseline, checkpoint: Checkpoint, asked: Answers, data_folder: str | None) -> bool:
    from gaudi_models.suite.reference.scores import scores_hold

    with blamed_on_the_reference(f"score {checkpoint.folder}"):
        return scores_hold(stored, checkpoint, asked, data_folder)
