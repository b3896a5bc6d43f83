"""Gate 1 for sampled cases: are the draws what the reference's distribution would give?

Each draw is mapped to its place in the reference's cumulative distribution, most likely token first. If the
sampler is right, those places are uniform, whatever the distribution of each step. That test is blind to a few
wild draws, though they are enough to ruin a text, so those are looked for apart.
"""

from collections.abc import Sequence

import numpy
from numpy.typing import NDArray

from gaudi_models.engines.protocol import TOP_TOKENS, ObservedRow
from gaudi_models.request import Sampling
from gaudi_models.suite.baseline import ReferenceRow

SIGNIFICANCE = 1e-5
_WILD_SHARES = (0.001, 0.005, 0.025)
# No small number: a sampler seeded alike would draw the jitter's own values, and the places would not be uniform.
_JITTER_SEED = list(b"places within a token")


def can_judge_draws(sampling: Sampling) -> bool:
    """A reshaped distribution is known only if top_k keeps it within the stored tokens."""
    return not sampling.reshapes or (sampling.top_k is not None and sampling.top_k <= TOP_TOKENS)


def judge_draws(
    references: Sequence[ReferenceRow], observed: Sequence[ObservedRow], sampling: Sampling, vocab_size: int
) -> str | None:
    """What is wrong with the draws, if anything."""
    wild = _beyond_top_k(observed, sampling) if sampling.reshapes else _too_unlikely(observed, vocab_size)
    return _leaning(references, observed, sampling) or wild


def _leaning(references: Sequence[ReferenceRow], observed: Sequence[ObservedRow], sampling: Sampling) -> str | None:
    from scipy.stats import kstest

    jitter = numpy.random.RandomState(_JITTER_SEED)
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


def _beyond_top_k(observed: Sequence[ObservedRow], sampling: Sampling) -> str | None:
    """By the engine's own figures, so that rounding and ties excuse nothing and accuse nothing."""
    assert sampling.top_k
    ahead = [
        sum(other > drawn for other in step)
        for row in observed
        for step, drawn in zip(row.logprobs, row.chosen_logprobs, strict=True)
    ]
    count = sum(each >= sampling.top_k for each in ahead)
    return f"{count} of {len(ahead)} draws are tokens that top_k = {sampling.top_k} rules out" if count else None


def _too_unlikely(observed: Sequence[ObservedRow], vocab_size: int) -> str | None:
    """A likelihood ratio against a sampler that now and then takes any token at all.

    Its mean is 1 for a right sampler, so it passes 1 / p with a chance of at most p.
    """
    drawn = numpy.array([logprob for row in observed for logprob in row.chosen_logprobs])
    ratios = [
        numpy.logaddexp(numpy.log1p(-share), numpy.log(share / vocab_size) - drawn).sum() for share in _WILD_SHARES
    ]
    log_ratio = numpy.logaddexp.reduce(ratios) - numpy.log(len(ratios))
    if not log_ratio > -numpy.log(SIGNIFICANCE):
        return None
    return (
        f"{len(drawn)} draws hold wild tokens, down to a log-probability of {drawn.min():.1f}: "
        f"p <= {numpy.exp(-log_ratio):.1g}, under the limit of {SIGNIFICANCE:g}"
    )


def _probabilities(logprobs: list[float], sampling: Sampling) -> NDArray[numpy.float64]:
    """Of each top token, then of all the others together."""
    if not sampling.reshapes:
        top = numpy.exp(logprobs)
        return numpy.append(top, max(0.0, 1 - top.sum()))
    weights = numpy.exp(numpy.append(logprobs, -numpy.inf) / sampling.temperature)
    weights[sampling.top_k :] = 0
    weights[weights.cumsum() - weights >= sampling.top_p * weights.sum()] = 0
    return weights / weights.sum()
