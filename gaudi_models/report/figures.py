"""Speeds and scores as the reports show them."""

from statistics import median
from typing import NamedTuple

from gaudi_models.suite.evidence import Score, Speed


class Spread(NamedTuple):
    middle: float
    low: float
    high: float

    def text(self, digits: int = 1) -> str:
        return f"{self.middle:.{digits}f} ({self.low:.{digits}f} to {self.high:.{digits}f})"


def first_token_ms(speed: Speed) -> Spread:
    """The median run, with the fastest and the slowest."""
    return _spread([1000 * run for runs in speed.seconds["first_token"] for run in runs])


def tokens_per_second(speed: Speed) -> Spread:
    """In decode, of the whole batch. A server's counts its prefills too."""
    if whole := speed.seconds.get("output_token"):
        return _spread([1 / run for runs in whole for run in runs])
    return _spread([speed.batch_size / run for runs in speed.seconds["decode"] for run in runs])


def percent(score: Score) -> Spread:
    """With Wilson's 95% interval."""
    from scipy.stats import binomtest

    interval = binomtest(score.right, score.questions).proportion_ci(method="wilson")
    return Spread(100 * score.right / score.questions, 100 * interval.low, 100 * interval.high)


def reference_percent(score: Score) -> float:
    return 100 * score.reference_right / score.questions


def _spread(values: list[float]) -> Spread:
    return Spread(median(values), min(values), max(values))
