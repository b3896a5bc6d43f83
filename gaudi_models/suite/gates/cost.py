"""What quantisation costs against the same checkpoint in bf16, and whether that has grown since it was stored."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from statistics import fmean, stdev
from typing import ClassVar

from gaudi_models.errors import GaudiModelsError
from gaudi_models.suite.baseline import Origin
from gaudi_models.suite.evidence import COST, NOT_FINITE, Evidence, Judged, Score
from gaudi_models.suite.gates.scores import Answer, Answers, Check, counted, judge_metric, paired, within
from gaudi_models.suite.outcome import Outcome, Status

WINDOW = 512  # tokens
STANDARD_ERRORS = 4.0
# A smaller change passes however steady it is: a share of the stored KL, of the tokens, and of the perplexity.
_KL_SHARE, _AGREEMENT, _LOSS = 0.1, 0.005, 0.005


@dataclass(frozen=True)
class Window:
    """Means over one stretch of WikiText-2."""

    text: str  # a digest
    kl: float
    agreement: float  # of the most likely token
    loss: float
    bf16_loss: float


@dataclass(frozen=True)
class Cost:
    windows: list[Window]
    answers: Answers
    bf16_answers: Answers

    def __post_init__(self) -> None:
        if len(self.windows) < 2:
            raise ValueError("a cost needs two windows or more")

    @property
    def is_finite(self) -> bool:
        figures = [figure for each in self.windows for figure in (each.kl, each.agreement, each.loss, each.bf16_loss)]
        answers = [each for side in (self.answers, self.bf16_answers) for task in side.values() for each in task]
        figures += [figure for answer in answers for figure in answer.loglikelihoods]
        return all(abs(figure) < NOT_FINITE for figure in figures)

    @property
    def kl(self) -> float:
        return fmean(each.kl for each in self.windows)

    @property
    def perplexities(self) -> tuple[float, float]:
        """In bf16, and quantised."""
        losses = fmean(each.bf16_loss for each in self.windows), fmean(each.loss for each in self.windows)
        return math.exp(min(losses[0], 700)), math.exp(min(losses[1], 700))

    @property
    def perplexity_increase(self) -> float:
        """In percent."""
        return 100 * (self.perplexities[1] / self.perplexities[0] - 1)


@dataclass(frozen=True)
class CostBaseline:
    FOLDER: ClassVar[str] = "cost"
    VERSION: ClassVar[int] = 1

    origin: Origin
    cost: Cost


@dataclass(frozen=True)
class CostLimits:
    """A ceiling, whatever is stored. docs/baselines.md has the figures that the defaults rest on."""

    kl: float = 1.0
    perplexity_increase: float = 100.0  # in percent


def judge_cost(cost: Cost, stored: Cost | None, limits: CostLimits, device: str) -> Outcome:
    if not cost.is_finite:
        evidence = Evidence(device, [COST], {COST: NOT_FINITE}, judged=_judged(cost, None))
        return Outcome(Status.REGRESSION, "the model's scores hold NaN or Inf", evidence=evidence)
    checks = [
        within(found, limit, f"{name}: {found:.3g}, limit {limit:g}")
        for name, found, limit in (
            ("KL", cost.kl, limits.kl),
            ("perplexity's increase in %", cost.perplexity_increase, limits.perplexity_increase),
        )
    ]
    try:
        checks = [*_against_stored(cost, stored), *checks] if stored else checks
    except GaudiModelsError:
        if all(check.ok for check in checks):  # a regression outranks trouble
            raise
    details = "\n".join([*sign_off_table(cost), "", *map(str, checks)])
    scores = [
        Score(task, metric, len(marks), sum(new for _, new in marks), sum(old for old, _ in marks))
        for task, metric, marks in _marks(cost)
    ]
    evidence = Evidence(device, judged=_judged(cost, stored), scores=scores)
    if failures := [check for check in checks if not check.ok]:
        evidence = replace(evidence, symptoms=[COST], sizes={COST: max(check.size for check in failures)})
        return Outcome(Status.REGRESSION, failures[0].line, details, evidence)
    summary = f"KL {cost.kl:.3g} and perplexity {cost.perplexity_increase:+.1f}% against bf16, on {device}"
    return Outcome(Status.PASS, summary, details, evidence)


def bf16_moved(cost: Cost, stored: Cost) -> bool:
    """Whether the unquantised model scores the text otherwise than it did, which no quantisation can cause."""
    changes = [new.bf16_loss - old.bf16_loss for old, new in zip(stored.windows, cost.windows, strict=False)]
    return cost.is_finite and abs(fmean(changes)) > max(STANDARD_ERRORS * _error(changes), _LOSS)


def _judged(cost: Cost, stored: Cost | None) -> Judged:
    """Every window is held to the ceiling, and a question to its stored answer."""
    held = {task: each[: len(stored.answers.get(task, [])) if stored else 0] for task, each in cost.answers.items()}
    (rows, steps), (all_rows, all_steps) = counted(held), counted(cost.answers)
    reasons = ["no stored cost holds these questions, so they are only scored"] if rows < all_rows else []
    windows = len(cost.windows)
    return Judged(windows + rows, windows * WINDOW + steps, all_rows - rows, all_steps - steps, reasons)


def sign_off_table(cost: Cost) -> list[str]:
    """In Markdown."""
    windows, (before, after) = cost.windows, cost.perplexities
    agreements, rises = (
        [100 * each.agreement for each in windows],
        [100 * (each.loss - each.bf16_loss) for each in windows],
    )
    text = f"WikiText-2, {len(windows)} x {WINDOW} tokens"
    rows = [
        ("Measure", "bf16", "Quantised", "Change, with its standard error"),
        ("---",) * 4,
        (
            f"Perplexity ({text})",
            f"{before:.2f}",
            f"{after:.2f}",
            f"{cost.perplexity_increase:+.1f}% ± {_error(rises) * after / before:.1f}",
        ),
        ("KL from bf16", "", f"{cost.kl:.4f}", f"± {_error([each.kl for each in windows]):.4f}"),
        ("Same top token as bf16", "", f"{fmean(agreements):.1f}%", f"± {_error(agreements):.1f}"),
    ]
    for task, metric, marks in _marks(cost):
        old, new = (100 * fmean(side) for side in zip(*marks, strict=True))
        change = f"{new - old:+.1f} ± {_error([100 * (b - a) for a, b in marks]):.1f}"
        moved = f"{marks.count((True, False))} lost, {marks.count((False, True))} gained"
        rows.append((f"{task} {metric} ({len(marks)} questions)", f"{old:.1f}", f"{new:.1f}", f"{change} ({moved})"))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows]


def _marks(cost: Cost) -> Iterator[tuple[str, str, list[tuple[bool, bool]]]]:
    for task, answers in cost.answers.items():
        pairs = paired(task, cost.bf16_answers, answers)
        for metric in answers[0].correct:
            yield task, metric, [(old.correct[metric], new.correct[metric]) for old, new in pairs]


def _error(values: list[float]) -> float:
    return stdev(values) / len(values) ** 0.5 if len(values) > 1 else math.nan


def _against_stored(cost: Cost, stored: Cost) -> Iterator[Check]:
    if not stored.is_finite:
        raise GaudiModelsError("the stored cost holds NaN or Inf; store it anew with --update-baselines")
    pairs = list(zip(stored.windows, cost.windows, strict=False))
    if any(old.text != new.text for old, new in pairs):
        raise GaudiModelsError("the stored cost is of other text: the data or the tokenizer has changed")

    def line(name: str, harm: Callable[[Window], float], floor: float) -> Check:
        changes = [harm(new) - harm(old) for old, new in pairs]
        limit = max(STANDARD_ERRORS * _error(changes), floor)
        return within(
            fmean(changes), limit, f"{name}: {fmean(changes):+.3g} from the stored figure, limit {limit:+.3g}"
        )

    yield line("KL", lambda each: each.kl, _KL_SHARE * stored.kl)
    yield line("share of other top tokens", lambda each: 1 - each.agreement, _AGREEMENT)
    yield line("log of perplexity", lambda each: each.loss, _LOSS)
    for task in (task for task in cost.answers if stored.answers.get(task)):
        shared: list[tuple[Answer, Answer]] = paired(
            task, stored.answers, cost.answers[task][: len(stored.answers[task])]
        )
        yield from (judge_metric(task, metric, shared) for metric in shared[0][0].correct)
