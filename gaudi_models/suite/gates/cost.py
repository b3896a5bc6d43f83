"""What quantisation costs against the same checkpoint in bf16, and whether that has grown since it was stored."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import ClassVar

from gaudi_models.errors import GaudiModelsError
from gaudi_models.suite.baseline import Origin
from gaudi_models.suite.evidence import COST, Evidence, Score
from gaudi_models.suite.gates.scores import Answer, Answers, judge_metric, paired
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
    kl: float | None = None
    perplexity_increase: float | None = None  # in percent


def judge_cost(cost: Cost, stored: Cost | None, limits: CostLimits, device: str) -> Outcome:
    lines = list(_against_stored(cost, stored)) if stored else []
    for name, found, limit in (
        ("KL", cost.kl, limits.kl),
        ("perplexity's increase in %", cost.perplexity_increase, limits.perplexity_increase),
    ):
        lines += [(found <= limit, f"{name}: {found:.3g}, limit {limit:g}")] if limit is not None else []
    details = "\n".join(
        [*sign_off_table(cost), "", *(f"{'ok  ' if ok else 'FAIL'} {line}" for ok, line in lines)]
    ).strip()
    scores = [
        Score(task, metric, len(marks), sum(new for _, new in marks), sum(old for old, _ in marks))
        for task, metric, marks in _marks(cost)
    ]
    if failures := [line for ok, line in lines if not ok]:
        return Outcome(Status.REGRESSION, failures[0], details, Evidence(device, [COST], scores=scores))
    summary = f"KL {cost.kl:.3g} and perplexity {cost.perplexity_increase:+.1f}% against bf16, on {device}"
    return Outcome(Status.PASS, summary, details, Evidence(device, scores=scores))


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
    return stdev(values) / len(values) ** 0.5


def _against_stored(cost: Cost, stored: Cost) -> Iterator[tuple[bool, str]]:
    pairs = list(zip(stored.windows, cost.windows, strict=False))
    if any(old.text != new.text for old, new in pairs):
        raise GaudiModelsError("the stored cost is of other text: the data or the tokenizer has changed")

    def line(name: str, harm: Callable[[Window], float], floor: float) -> tuple[bool, str]:
        changes = [harm(new) - harm(old) for old, new in pairs]
        limit = max(STANDARD_ERRORS * _error(changes), floor)
        return fmean(changes) <= limit, f"{name}: {fmean(changes):+.3g} from the stored figure, limit {limit:+.3g}"

    yield line("KL", lambda each: each.kl, _KL_SHARE * stored.kl)
    yield line("share of other top tokens", lambda each: 1 - each.agreement, _AGREEMENT)
    yield line("log of perplexity", lambda each: each.loss, _LOSS)
    for task in (task for task in cost.answers if stored.answers.get(task)):
        shared: list[tuple[Answer, Answer]] = paired(
            task, stored.answers, cost.answers[task][: len(stored.answers[task])]
        )
        yield from (judge_metric(task, metric, shared) for metric in shared[0][0].correct)
