"""Gate 1 for sampled cases: are the draws what the reference's distribution would give?

Each draw is mapped to its place in the reference's cumulative distribution, most likely token first. If the
sampler is right, those places are uniform, whatever the distribution of each step.
"""

from collections.abc import Sequence

import numpy
from numpy.typing import NDArray

from gaudi_models.engines.protocol import TOP_TOKENS, ObservedRow
from gaudi_models.options import Sampling
from gaudi_models.suite.baseline import ReferenceRow

SIGNIFICANCE = 1e-5


def can_judge_draws(sampling: Sampling) -> bool:
    """A reshaped distribution is known only if top_k keeps it within the stored tokens."""
    return not sampling.reshapes or (sampling.top_k is not None and sampling.top_k <= TOP_TOKENS)


def judge_draws(references: Sequence[ReferenceRow], observed: Sequence[ObservedRow], sampling: Sampling) -> str | None:
    """What is wrong with the draws, if anything."""
    from scipy.stats import kstest

    jitter = numpy.random.RandomState(0)
    places = []
    for reference, row in zip(references, observed, strict=True):
        for top, token in zip(reference.top_logprobs, row.chosen, strict=False):
            probabilities = _probabilities(list(top.values()), sampling)
            rank = list(top).index(token) if token in top else len(top)
            places.append(probabilities[:rank].sum() + jitter.uniform() * probabilities[rank])
    result = kstest(places, "uniform")
    if result.pvalue >= SIGNIFICANCE:
        return None
    leaning = "unlikely" if numpy.mean(places) > 0.5 else "likely"
    return (
        f"{len(places)} draws under {sampling} lean to {leaning} tokens: Kolmogorov-Smirnov distance "
        f"{result.statistic:.2f}, p = {result.pvalue:.1g}, under the limit of {SIGNIFICANCE:g}"
    )


def _probabilities(logprobs: list[float], sampling: Sampling) -> NDArray[numpy.float64]:
    """Of each top token, then of all the others together."""
    if not sampling.reshapes:
        top = numpy.exp(logprobs)
        return numpy.append(top, max(0.0, 1 - top.sum()))
    assert can_judge_draws(sampling)
    weights = numpy.exp(numpy.append(logprobs, -numpy.inf) / sampling.temperature)
    weights[sampling.top_k :] = 0
    weights[weights.cumsum() - weights >= sampling.top_p * weights.sum()] = 0
    return weights / weights.sum()
