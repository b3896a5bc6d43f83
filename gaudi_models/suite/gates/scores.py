"""Gate 3: lm-eval results, paired question by question with those of lm-eval's own `hf` model."""

import hashlib
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, ClassVar, NamedTuple

from gaudi_models.errors import GaudiModelsError
from gaudi_models.suite.baseline import Origin
from gaudi_models.suite.evidence import NOT_FINITE, SCORES, Evidence, Judged, Score, brief
from gaudi_models.suite.outcome import Outcome, Status

SIGNIFICANCE = 0.005
# Multiples of what bf16 costs the reference.
DRIFT_FACTORS = {"bfloat16": 3.0, "float16": 3.0, "float32": 0.05}
CRITERION = (
    "Criterion: each question is paired with the stored fp32 reference. A task fails if it loses more answers "
    f"than it gains beyond chance (exact sign test, one-sided, p < {SIGNIFICANCE}), or if its log-likelihoods "
    f"drift by more than {DRIFT_FACTORS['bfloat16']:g} times what bf16 costs the reference "
    f"({DRIFT_FACTORS['float32']:g} times in fp32)."
)
_RIGHT_OR_WRONG = ("acc", "acc_norm", "exact_match")


@dataclass(frozen=True)
class Answer:
    question: str  # a digest of the prompt and choices; the data itself is not stored
    correct: dict[str, bool]  # by metric
    loglikelihoods: list[float]
    bf16_drift: float = 0.0  # in a baseline: how far bf16 moves the reference's log-likelihoods


Answers = dict[str, list[Answer]]  # by task


@dataclass(frozen=True)
class ScoreBaseline:
    FOLDER: ClassVar[str] = "lm_eval"
    VERSION: ClassVar[int] = 1

    origin: Origin
    tasks: Answers


def answers_from(samples: Mapping[str, Sequence[dict[str, Any]]]) -> Answers:
    """From the `samples` of lm-eval's results."""

    def answer(sample: dict[str, Any]) -> Answer:
        responses = [each[0] if isinstance(each, list | tuple) else each for each in sample["filtered_resps"]]
        asked = json.dumps([sample["arguments"], sample["filter"]], default=str)
        return Answer(
            question=hashlib.sha256(asked.encode()).hexdigest()[:10],
            correct={metric: bool(sample[metric]) for metric in _RIGHT_OR_WRONG if metric in sample},
            loglikelihoods=[round(each, 5) for each in responses if isinstance(each, float)],
        )

    return {task: [answer(sample) for sample in rows] for task, rows in samples.items()}


def drift(one: Answer, other: Answer) -> float:
    return fmean([abs(a - b) for a, b in zip(one.loglikelihoods, other.loglikelihoods, strict=True)] or [0])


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
            "the data or lm-eval's definition has changed, so record the baseline again"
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


def judge_scores(stored: ScoreBaseline, found: Answers, precision: str, rows: int = 0) -> Outcome:
    """`rows` is how many questions of each stored task were asked for, if the run was meant to cover them all."""
    checks, scores, reasons = [], [], []
    for task, answers in found.items():
        pairs = paired(task, stored.tasks, answers)
        for metric in pairs[0][0].correct:
            checks.append(judge_metric(task, metric, pairs))
            expected, right = (sum(answer.correct[metric] for answer in side) for side in zip(*pairs, strict=True))
            scores.append(Score(task, metric, len(pairs), right, expected))
        if not all(math.isfinite(each) for old, _ in pairs for each in (*old.loglikelihoods, old.bf16_drift)):
            raise GaudiModelsError(f"the reference's {task} answers hold NaN or Inf, so they can judge nothing")
        moved = fmean(drift(*pair) for pair in pairs)
        if not math.isfinite(moved):
            checks.append(Check(False, f"{task} log-likelihoods: NaN or Inf", NOT_FINITE))
        elif precision not in DRIFT_FACTORS:
            reasons.append(f"{task} log-likelihoods: not judged, since the reference did not round its scores")
        elif pairs[0][0].loglikelihoods:
            limit = DRIFT_FACTORS[precision] * fmean(reference.bf16_drift for reference, _ in pairs)
            checks.append(within(moved, limit, f"{task} log-likelihoods: mean drift {moved:.2g}, limit {limit:.2g}"))
    lacking = {task: min(rows, len(answers)) - len(found.get(task, [])) for task, answers in stored.tasks.items()}
    short = [f"{count} of the {task} questions were not asked" for task, count in lacking.items() if count > 0]
    left = sum(count for count in lacking.values() if count > 0)
    evidence = Evidence(scores=scores, judged=Judged(*counted(found), left, left, reasons + short))
    details = "\n".join([CRITERION, *map(str, checks), *reasons])
    if failures := [check for check in checks if not check.ok]:
        evidence = replace(evidence, symptoms=[SCORES], sizes={SCORES: max(check.size for check in failures)})
        return Outcome(Status.REGRESSION, failures[0].line, details, evidence)
    if short or not checks:
        summary = f"{short[0]}: is the data whole?" if short else "no question was judged"
        return Outcome(Status.ERROR, summary, details, evidence)
    return Outcome(Status.PASS, f"{len(found)} tasks agree with the reference", details, evidence)


def counted(answers: Answers) -> tuple[int, int]:
    """The rows and steps: a question is a row, and each of its choices is a step."""
    questions = [answer for each in answers.values() for answer in each]
    return len(questions), sum(len(answer.loglikelihoods) or 1 for answer in questions)


def judge_metric(task: str, metric: str, pairs: list[tuple[Answer, Answer]]) -> Check:
    marks = [(reference.correct[metric], answer.correct[metric]) for reference, answer in pairs]
    lost, gained, count = marks.count((True, False)), marks.count((False, True)), len(marks)
    expected, score = (100 * fmean(column) for column in zip(*marks, strict=True))
    needed = _losses_to_fail(gained)
    right = sum(was_right for was_right, _ in marks)
    power = f"{100 * (needed - gained) / count:.1f} points" if needed <= right else "none at this size"
    line = (
        f"{task} {metric}: {score:.1f} against {expected:.1f} on {count} questions, {lost} lost and {gained} gained; "
        f"smallest detectable drop: {power}"
    )
    return within(lost, needed - 1, line)


def _losses_to_fail(gained: int) -> int:
    from scipy.stats import binom

    lost = gained + 1
    while binom.cdf(gained, lost + gained, 0.5) >= SIGNIFICANCE:
        lost += 1
    return lost
