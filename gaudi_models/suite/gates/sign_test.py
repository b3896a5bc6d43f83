"""The sign test on paired answers: when a drop is clear, when its absence is, and how often one would be seen."""

import functools

SIGNIFICANCE = 0.005  # for one metric of one task, over all looks
_MISSED = 0.01  # A look stops early on a real drop at most this often.
_CHURN = 0.5  # A fault is taken to gain this many answers for each that it loses on balance.


@functools.cache
def losses_to_fail(gained: int, looks: int = 1) -> int:
    from scipy.stats import binom

    lost = gained + 1
    while binom.cdf(gained, lost + gained, 0.5) >= SIGNIFICANCE / looks:
        lost += 1
    return lost


def rules_out(drop: float, lost: int, gained: int, questions: int) -> bool:
    """Tells whether so few answers were lost that the score cannot have fallen by `drop` points."""
    from scipy.stats import norm, poisson

    expected = drop / 100 * questions
    spread = max(lost + gained, (1 + 2 * _CHURN) * expected) ** 0.5
    return bool(min(poisson.cdf(lost, expected), norm.cdf((lost - gained - expected) / spread)) < _MISSED)


@functools.cache
def power(drop: float, questions: int, looks: int = 1) -> float:
    """Returns the chance that the test fails a score which is `drop` points lower."""
    from scipy.stats import binom

    gains, losses = _CHURN * drop / 100, (1 + _CHURN) * drop / 100
    return float(
        sum(
            binom.pmf(gained, questions, gains)
            * binom.sf(losses_to_fail(gained, looks) - 1, questions - gained, losses / (1 - gains))
            for gained in range(int(binom.isf(1e-4, questions, gains)) + 1)
        )
    )
