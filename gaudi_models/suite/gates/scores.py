"""Gate 3: lm-eval results, paired question by question with those of lm-eval's own `hf` model."""

import math
from dataclasses import replace
from statistics import fmean
from typing import Any, NamedTuple

from gaudi_models.base.distance import NOT_FINITE, brief
from gaudi_models.base.options import NOTHING, RunOptions
from gaudi_models.engines.measures import Answer, Answers, answers_from, drift
from gaudi_models.engines.workers import jobs
from gaudi_models.engines.workers.crew import Workers
from gaudi_models.errors import GaudiModelsError, require_extra
from gaudi_models.inputs.checkpoint import Checkpoint
from gaudi_models.inputs.fingerprint import is_partial
from gaudi_models.inputs.quantization import declared_rounding
from gaudi_models.suite.cases.scenario import Scenario
from gaudi_models.suite.cases.workloads import eval_looks
from gaudi_models.suite.evidence import SCORES, Evidence, Judged, Score
from gaudi_models.suite.gates.card import card_gate
from gaudi_models.suite.gates.ranks import ranks_for, require_able
from gaudi_models.suite.gates.sign_test import SIGNIFICANCE, losses_to_fail, power, rules_out
from gaudi_models.suite.reference import blamed_on_the_reference
from gaudi_models.suite.reference.lookup import References
from gaudi_models.suite.results import Outcome, Status
from gaudi_models.suite.store.folder import BaselineStore
from gaudi_models.suite.store.formats import ScoreBaseline

_USUAL_DROP = 4.0  # in points; the power is given for this one unless the user names another
# Multiples of what bf16 costs the reference.
DRIFT_FACTORS = {"bfloat16": 3.0, "float16": 3.0, "float32": 0.05}
CRITERION = (
    "Criterion: each question is paired with the stored fp32 reference. A task fails if it loses more answers "
    f"than it gains beyond chance (exact sign test, one-sided, p < {SIGNIFICANCE}), or if its log-likelihoods "
    f"drift by more than {DRIFT_FACTORS['bfloat16']:g} times what bf16 costs the reference "
    f"({DRIFT_FACTORS['float32']:g} times in fp32)."
)
_ROUNDED = " Here that cost includes rounding activations or the cache as the engine does."
_RECORD = "`gaudi-models baselines record --gate lm-eval --model M` records one"


class Sought(NamedTuple):
    drop: float = _USUAL_DROP
    looks: int = 1  # They share the chance of a false alarm.


def scores_gate(scenario: Scenario, references: References, workers: Workers) -> Outcome:
    require_extra("eval", "lm-eval")
    spec, options, rows = scenario.spec, scenario.options, scenario.workload.eval_rows
    drop = 0.0 if spec.tier == "tiny" else scenario.workload.eval_drop
    if spec.card:
        require_able(scenario, references, workers)
        return card_gate(scenario, spec.card, references, workers)
    if options.adapter:
        return Outcome(Status.NOT_RUN, "the stored lm-eval answers are of the checkpoint without an adapter")
    if options.quantizes:
        return Outcome(Status.NOT_RUN, "FP8's lm-eval scores are judged by the cost gate")
    references.stored.require(ScoreBaseline, spec)
    require_able(scenario, references, workers)
    setup, call = ranks_for(scenario, references, workers)
    stored = references.stored.scores(spec, references.checkpoint(spec), references.eval_data, drop)
    precision, rounded = options.precision.partition("+")[0], None
    if _engine_rounds(options, references.checkpoint(spec)):
        from gaudi_models.suite.reference.rounded_scores import rounded_answers

        precision, rounded = "bfloat16", rounded_answers(scenario, references)
    most = min(rows, max(map(len, stored.tasks.values()))) if drop else rows
    looks = [*(each for each in (eval_looks(drop)[:-1] if drop else ()) if each < most), most]
    answers: Answers = {}
    for look in looks:
        unclear = {task for task in answers if _is_unclear(paired(task, stored.tasks, answers[task]), drop)}
        if answers and not unclear:
            break
        # lm-eval names a group's tasks after the group.
        names = [name for name in spec.tasks if any(task.startswith(name) for task in unclear)] or list(spec.tasks)
        device, more = call(jobs.evaluate, setup, names, look, spec.shots, references.eval_data)[0]
        answers |= more
        outcome = judge_scores(stored, answers, precision, looks[0], rounded, Sought(drop or _USUAL_DROP, len(looks)))
        if outcome.status is not Status.PASS:
            break
    return replace(
        outcome, summary=f"{outcome.summary}, on {device}", evidence=replace(outcome.evidence, device=device)
    )


def _is_unclear(pairs: list[tuple[Answer, Answer]], drop: float) -> bool:
    return not all(rules_out(drop, *_changes(metric, pairs), len(pairs)) for metric in pairs[0][0].correct)


def _changes(metric: str, pairs: list[tuple[Answer, Answer]]) -> tuple[int, int]:
    """Returns how many answers were lost, and how many gained."""
    marks = [(reference.correct[metric], answer.correct[metric]) for reference, answer in pairs]
    return marks.count((True, False)), marks.count((False, True))


def _engine_rounds(options: RunOptions, checkpoint: Checkpoint) -> bool:
    """Whether the engine rounds activations or its cache, as the user states or the checkpoint declares."""
    if NOTHING in options.engine_rounds or options.precision == "float32":
        return False
    return bool(options.engine_rounds or declared_rounding(checkpoint))


def shared_with(stored: ScoreBaseline, found: Answers) -> Answers:
    """The answers to questions that the baseline holds too."""
    known = {(task, answer.question) for task, answers in stored.tasks.items() for answer in answers}
    shared = {task: [a for a in answers if (task, a.question) in known] for task, answers in found.items()}
    return {task: answers for task, answers in shared.items() if answers}


def paired(task: str, stored: Answers, answers: list[Answer]) -> list[tuple[Answer, Answer]]:
    if not answers:
        raise GaudiModelsError(f"lm-eval asked no {task} question")
    known = {answer.question: answer for answer in stored.get(task, [])}
    pairs = [(known[answer.question], answer) for answer in answers if answer.question in known]
    if len(pairs) < len(answers):
        raise GaudiModelsError(
            f"the stored reference holds {len(pairs)} of these {len(answers)} {task} questions: "
            "the data, --num-fewshot or lm-eval's definition has changed, so record the baseline again"
        )
    return pairs


class Check(NamedTuple):
    ok: bool
    line: str
    size: float  # the figure as a share of its limit

    def __str__(self) -> str:
        return f"{'ok  ' if self.ok else 'FAIL'} {self.line}"


def within(figure: float, limit: float, line: str) -> Check:
    """NaN is within no limit."""
    return Check(figure <= limit, line, brief(figure / max(limit, 1e-12)))


def judge_scores(
    stored: ScoreBaseline,
    found: Answers,
    precision: str,
    rows: int = 0,
    rounded: Answers | None = None,
    sought: Sought = Sought(),  # noqa: B008
) -> Outcome:
    """`rows` is how many questions of each stored task were asked for, if the run was meant to cover them all.

    `rounded` has some of the reference's answers under the engine's own rounding, whose drift then counts as noise.
    """
    checks, scores, reasons = [], [], []
    for task, answers in found.items():
        pairs = paired(task, stored.tasks, answers)
        for metric in pairs[0][0].correct:
            checks.append(judge_metric(task, metric, pairs, sought))
            expected, right = (sum(answer.correct[metric] for answer in side) for side in zip(*pairs, strict=True))
            scores.append(Score(task, metric, len(pairs), right, expected))
        if not all(math.isfinite(each) for old, _ in pairs for each in (*old.loglikelihoods, old.bf16_drift)):
            raise GaudiModelsError(f"the reference's {task} answers hold NaN or Inf, so they can judge nothing")
        moved = fmean(drift(*pair) for pair in pairs)
        if not math.isfinite(moved):
            checks.append(Check(False, f"{task} log-likelihoods: NaN or Inf", NOT_FINITE))
        elif precision not in DRIFT_FACTORS:
            reasons.append(f"{task} log-likelihoods: not judged, since the reference has no noise in {precision}")
        elif pairs[0][0].loglikelihoods:
            noise = fmean(drift(*pair) for pair in paired(task, stored.tasks, rounded[task])) if rounded else 0.0
            if not math.isfinite(noise):
                raise GaudiModelsError(f"under the engine's rounding, the reference's {task} answers hold NaN or Inf")
            limit = DRIFT_FACTORS[precision] * max(noise, fmean(reference.bf16_drift for reference, _ in pairs))
            checks.append(within(moved, limit, f"{task} log-likelihoods: mean drift {moved:.2g}, limit {limit:.2g}"))
    lacking = {task: min(rows, len(answers)) - len(found.get(task, [])) for task, answers in stored.tasks.items()}
    short = [f"{count} of the {task} questions were not asked" for task, count in lacking.items() if count > 0]
    left = sum(count for count in lacking.values() if count > 0)
    evidence = Evidence(scores=scores, judged=Judged(*counted(found), left, left, reasons + short))
    details = "\n".join([CRITERION + (_ROUNDED if rounded else ""), *map(str, checks), *reasons])
    if failures := [check for check in checks if not check.ok]:
        evidence = replace(evidence, symptoms=[SCORES], sizes={SCORES: max(check.size for check in failures)})
        return Outcome(Status.REGRESSION, failures[0].line, details, evidence)
    if short or not checks:
        summary = f"{short[0]}: is the data whole?" if short else "no question was judged"
        return Outcome(Status.ERROR, summary, details, evidence)
    unclear = [len(each) for task, each in found.items() if _is_unclear(paired(task, stored.tasks, each), sought.drop)]
    visible = f"a drop of {sought.drop:g} points is ruled out"
    if unclear:
        chance = power(sought.drop, min(unclear), sought.looks)
        visible = f"it would see a drop of {sought.drop:g} points {chance:.0%} of the time"
    if unclear and min(unclear) < (enough := eval_looks(sought.drop)[-1]):
        details += (
            f"\nNine times in ten takes up to {enough:,} questions a task. "
            f"Give --eval-drop {sought.drop:g} to `gaudi-models baselines record`, and to this run."
        )
    how = " in their answers alone" if reasons else ""
    return Outcome(
        Status.PASS,
        f"{len(found)} tasks agree with the reference{how}; {visible}",
        details,
        replace(evidence, visible=visible),
    )


def counted(answers: Answers) -> tuple[int, int]:
    """The rows and steps: a question is a row, and each of its choices is a step."""
    questions = [answer for each in answers.values() for answer in each]
    return len(questions), sum(len(answer.loglikelihoods) or 1 for answer in questions)


def judge_metric(task: str, metric: str, pairs: list[tuple[Answer, Answer]], sought: Sought = Sought()) -> Check:  # noqa: B008
    (lost, gained), count = _changes(metric, pairs), len(pairs)
    right, needed = sum(reference.correct[metric] for reference, _ in pairs), losses_to_fail(gained, sought.looks)
    least = f"{100 * (needed - gained) / count:.1f} points" if needed <= right else "none at this size"
    line = (
        f"{task} {metric}: {100 * (right - lost + gained) / count:.1f} against {100 * right / count:.1f} on {count} "
        f"questions, {lost} lost and {gained} gained; smallest detectable drop: {least}; "
        f"power against {sought.drop:g} points: {power(sought.drop, count, sought.looks):.0%}"
    )
    return within(lost, needed - 1, line)


def judge_evaluation(
    store: BaselineStore,
    checkpoint: Checkpoint,
    options: RunOptions,
    samples: dict[str, Any],
    data_folder: str | None,
    is_steered: bool = False,
) -> Outcome:
    """`samples` are those of lm-eval's results. `is_steered` says that the checkpoint's settings shaped their texts."""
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
    steered = [task for task, each in answers.items() if is_steered and not any(one.loglikelihoods for one in each)]
    answers = {task: each for task, each in answers.items() if task not in steered}
    shared = shared_with(stored, answers)
    lacking = ", ".join(task for task, each in answers.items() if len(shared.get(task, [])) < len(each))
    reasons = [f"the reference lacks questions of {lacking}"] if lacking else []
    if steered:
        reasons.append(f"the reference answers {', '.join(steered)} without the checkpoint's generation settings")
    if not shared:
        return only_scored(
            f"the reference holds none of these questions of {lacking}" if lacking or not steered else reasons[0]
        )
    outcome = judge_scores(stored, shared, options.precision)
    if outcome.status is Status.REGRESSION and is_partial(stored.origin.fingerprint):
        try:
            if not scores_hold(stored, checkpoint, shared, data_folder):
                return only_scored(f"the checkpoint has changed since its reference was recorded; {_RECORD} anew")
        except GaudiModelsError as error:  # a regression outranks trouble
            reasons.append(f"the stored reference was not confirmed, since {error}")
    held = outcome.evidence.judged
    judged = Judged(held.rows, held.steps, rows - held.rows, steps - held.steps, held.reasons + reasons)
    return replace(outcome, evidence=replace(outcome.evidence, judged=judged))


def scores_hold(stored: ScoreBaseline, checkpoint: Checkpoint, asked: Answers, data_folder: str | None) -> bool:
    """Whether transformers still gives the stored answers, as far as the last of the `asked` questions."""
    import torch

    from gaudi_models.suite.reference.scores import reference_answers

    questions = {answer.question for answers in asked.values() for answer in answers}
    rows = max(
        number for task in asked for number, each in enumerate(stored.tasks[task], 1) if each.question in questions
    )
    with blamed_on_the_reference(f"score {checkpoint.folder}"):
        found = reference_answers(checkpoint, torch.float32, list(asked), rows, data_folder)
    return judge_scores(stored, found, "float32").status is Status.PASS
