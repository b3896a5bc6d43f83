"""Gate 1 for sampled rows: could a right sampler have drawn these tokens?

Each draw is mapped to its place in the cumulative distribution, most likely token first. If the sampler is right,
those places are uniform, whatever the distribution of each step. That test is blind to a few wild draws, though
they are enough to ruin a text, so those are looked for apart. So is a temperature that is a little off.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist

import numpy
from numpy.typing import NDArray
from scipy.special import logsumexp

from gaudi_models.base import rates
from gaudi_models.base.request import Sampling
from gaudi_models.engines.protocol import ObservedRow
from gaudi_models.suite.store.formats import ReferenceRow

_OTHER_TEMPERATURES = numpy.array([0.75, 0.86, 1.15, 1.35])  # as multiples of the one that was asked for
_FINEST_TEMPERATURE = 0.12  # A share much smaller than theirs fits none of them better.
_WILD_SHARES = numpy.array([0.001, 0.005, 0.025, 0.5])
# Rounding at a filter's edge bends the places a little. More draws than this would show it in a right sampler.
_MOST_DRAWS = 2048
_SAMPLERS_ROUNDING = 0.1  # A sampler that works in bf16 may move a token's log-odds by this much.
# No small number: a sampler seeded alike would draw the jitter's own values, and the places would not be uniform.
_JITTER_SEED = list(b"places within a token")

Logprobs = NDArray[numpy.float64]


@dataclass(frozen=True)
class Draw:
    before: float  # the chance of a likelier token
    share: float  # the chance of this token, or of one that ties with it
    logprob: float  # of this token under the temperature, even if a filter rules it out
    excess: float = 0.0  # the least error in log-odds that would let it through the filters
    is_listed: bool = True  # If so, its figure is the engine's own, and rounding cannot have bent it.
    likelier: tuple[float, ...] = (0.0,) * len(_OTHER_TEMPERATURES)  # by this log-ratio, at each other temperature
    information: float = 0.0  # Fisher's, on the temperature's logarithm


@dataclass(frozen=True)
class Doubt:
    """How far rounding alone may move the figures of a step."""

    error: float = 0.0  # in one log-probability, at worst
    kl: float = 0.0  # on average


def draw_from(logprobs: Logprobs, token: int, sampling: Sampling, is_listed: bool = True) -> Draw:
    """`logprobs` [V] are the whole distribution, before the temperature and filters."""
    ranked, own = numpy.sort(logprobs)[::-1], logprobs[token]
    ahead, through = int((ranked > own).sum()), int((ranked >= own).sum())
    if sampling.top_k:
        ranked = ranked[ranked >= ranked[: sampling.top_k][-1]]
    weights = numpy.exp((ranked - ranked[0]) / sampling.temperature)
    before = numpy.append(0, weights.cumsum()) / weights.sum()
    kept = int((before[:-1] < sampling.top_p).sum()) if sampling.top_p < 1 else len(ranked)
    floor = ranked[0] + sampling.temperature * numpy.log(sampling.min_p) if sampling.min_p else -numpy.inf
    by_top_p, kept = kept, min(kept, int((ranked >= floor).sum()))
    start, end = (before[min(each, kept)] / before[kept] for each in (ahead, through))
    logits, drawn = (ranked[:kept] - ranked[0]) / sampling.temperature, (own - ranked[0]) / sampling.temperature
    logprob = drawn - numpy.log(weights[:kept].sum())
    if ahead >= kept:
        excess = max(_excess(ranked - own, before[:-1], sampling) if ahead >= by_top_p else 0.0, floor - own)
        return Draw(float(start), float(end - start), float(logprob), float(excess), is_listed)
    logits = logits[numpy.isfinite(logits)]
    totals = numpy.exp(logits / _OTHER_TEMPERATURES[:, None]).sum(1)
    likelier = tuple((drawn / _OTHER_TEMPERATURES - numpy.log(totals) - logprob).tolist())
    return Draw(float(start), float(end - start), float(logprob), 0.0, is_listed, likelier, information_of(logits))


def information_of(logits: Logprobs) -> float:
    """Returns the variance of the drawn token's logit, which is what one draw tells of the temperature."""
    shares = numpy.exp(logits - logits.max())
    shares /= shares.sum()
    return float(shares @ (logits - shares @ logits) ** 2)


def _excess(leads: Logprobs, before: Logprobs, sampling: Sampling) -> float:
    """The token may overtake those with a lead on it, and those that stay ahead may lose mass, in any mix."""
    with numpy.errstate(all="ignore"):
        odds = numpy.log(before / (1 - before)) - numpy.log(numpy.divide(sampling.top_p, 1 - sampling.top_p))
    return float(numpy.fmax(leads, sampling.temperature * odds).clip(0).min())


def forced_draws(reference: ReferenceRow, row: ObservedRow, sampling: Sampling) -> list[Draw]:
    """The engine reports on the reference's likeliest tokens, so a reshaped sampling needs a top_k within them."""
    draws = []
    steps = zip(reference.top_logprobs, numpy.array(row.logprobs), row.chosen, row.chosen_logprobs, strict=False)
    for top, listed, token, own in steps:
        if not numpy.isfinite(listed).all():
            continue  # The step fails on its numbers.
        rank = list(top).index(token) if token in top else len(top)
        if sampling.reshapes:
            # Whether top_k rules the token out is judged on the engine's own figures, by `beyond_top_k`.
            draw = draw_from(numpy.append(listed, -numpy.inf), rank, sampling)
            draws.append(replace(draw, logprob=0.0, excess=0.0))
        else:
            shares = numpy.append(numpy.exp(listed), max(0.0, 1 - numpy.exp(listed).sum()))
            draws.append(Draw(shares[:rank].sum(), shares[rank], own))
    return draws


def searched_draw(logprobs: Logprobs, token: int, held_back: Collection[int], temperature: float) -> Draw:
    """Gives a search or a penalty the benefit of the doubt: it may have ruled out any token that is `held_back`."""
    rivals = numpy.delete(logprobs, [each for each in held_back if each != token])
    as_drawn = logprobs[token] / temperature - logsumexp(rivals / temperature)
    as_searched = -2 * numpy.log1p((rivals > logprobs[token]).sum())
    return Draw(0.0, 1.0, float(max(as_drawn, as_searched)))


def judge_draws(
    rows: Mapping[str, Sequence[Draw]],
    sampling: Sampling,
    vocab_size: int,
    doubt: Doubt = Doubt(),
) -> list[str]:
    """Returns what is wrong with the draws."""
    # A low temperature magnifies the rounding in a figure that is the reference's, and not the engine's.
    excuse = 2 * doubt.error * max(0.0, 1 / sampling.temperature - 1)
    excused = {
        label: [each if each.is_listed else replace(each, logprob=each.logprob + excuse) for each in draws]
        for label, draws in rows.items()
    }
    if not any(rows.values()):
        return []
    lean = _leaning(rows, sampling) or _other_temperature(rows, sampling, doubt.kl)
    problems = lean, wild_tokens(excused, vocab_size), _ruled_out(rows, sampling, doubt.error)
    return [problem for problem in problems if problem]


def beyond_top_k(observed: Sequence[ObservedRow], sampling: Sampling) -> list[str]:
    """By the engine's own figures, so that rounding and ties excuse nothing and accuse nothing."""
    ahead = [
        sum(other > drawn for other in step)
        for row in observed
        for step, drawn in zip(row.logprobs, row.chosen_logprobs, strict=True)
    ]
    count = sum(each >= sampling.top_k for each in ahead) if sampling.top_k else 0
    return [f"{count} of {len(ahead)} draws are tokens that top_k = {sampling.top_k} rules out"] if count else []


def wild_tokens(rows: Mapping[str, Sequence[Draw]], vocab_size: int) -> str | None:
    """A likelihood ratio against a sampler that now and then takes any token at all, in one row or in all.

    Its mean is 1 for a right sampler, so it passes 1 / p with a chance of at most p.
    """
    drawn = {label: numpy.array([each.logprob for each in draws]) for label, draws in rows.items()}
    right, wild = numpy.log1p(-_WILD_SHARES), numpy.log(_WILD_SHARES / vocab_size)
    ratios = numpy.array([numpy.logaddexp(right, wild - each[:, None]).sum(0) for each in drawn.values()])
    mixed = [logsumexp(each) - numpy.log(each.size) for each in (ratios, ratios.sum(0))]
    log_ratio = logsumexp(mixed) - numpy.log(2)
    if log_ratio <= -numpy.log(rates.DRAWS):
        return None
    label, worst = list(drawn.items())[ratios.max(1).argmax()]
    return (
        f"{sum(map(len, drawn.values()))} steps hold wild tokens, down to a log-probability of {worst.min():.1f} in "
        f"{label}, step {worst.argmin() + 1}: p <= {numpy.exp(-log_ratio):.1g}, under the limit of {rates.DRAWS:g}"
    )


def _leaning(rows: Mapping[str, Sequence[Draw]], sampling: Sampling) -> str | None:
    from scipy.stats import kstest, kstwo

    jitter = numpy.random.RandomState(_JITTER_SEED)
    places = [each.before + jitter.uniform() * each.share for draws in rows.values() for each in draws]
    distance = kstest(places, "uniform").statistic
    if (chance := kstwo.sf(distance, min(len(places), _MOST_DRAWS))) >= rates.DRAWS:
        return None
    leaning = "unlikely" if numpy.mean(places) > 0.5 else "likely"
    return (
        f"{len(places)} draws under {named(sampling)} lean to {leaning} tokens: Kolmogorov-Smirnov distance "
        f"{distance:.2f}, p = {chance:.1g}, under the limit of {rates.DRAWS:g}"
    )


def _other_temperature(rows: Mapping[str, Sequence[Draw]], sampling: Sampling, noise: float) -> str | None:
    """Another likelihood ratio. Noise in the logits flattens a distribution by about its KL, which is excused."""
    likelier = numpy.array([each.likelier for draws in rows.values() for each in draws])
    excuse = 2 * noise / sampling.temperature**2 * numpy.abs(1 - 1 / _OTHER_TEMPERATURES)
    ratios = (likelier - excuse).sum(0)
    if (log_ratio := logsumexp(ratios) - numpy.log(len(ratios))) <= -numpy.log(rates.DRAWS):
        return None
    fitting = sampling.temperature * _OTHER_TEMPERATURES[ratios.argmax()]
    return (
        f"{len(likelier)} draws under {named(sampling)} fit a temperature of {fitting:.2g} better: "
        f"p <= {numpy.exp(-log_ratio):.1g}, under the limit of {rates.DRAWS:g}"
    )


def needed_information(share: float, power: float) -> float:
    """Returns how much the draws must tell, for a temperature that is off by this share to be seen that often."""
    margin, threshold = NormalDist().inv_cdf(power), numpy.log(len(_OTHER_TEMPERATURES) / rates.DRAWS)
    return float((margin + numpy.sqrt(margin**2 + 2 * threshold)) / numpy.log1p(share)) ** 2


def visible_temperature(rows: Iterable[Sequence[Draw]]) -> float:
    """Returns the share by which the temperature would have had to be off, for these draws to show it."""
    information = sum(each.information for draws in rows for each in draws)
    logarithm = numpy.sqrt(needed_information(numpy.e - 1, rates.POWER) / max(information, 1))
    return max(float(numpy.expm1(logarithm)), _FINEST_TEMPERATURE)


def _ruled_out(rows: Mapping[str, Sequence[Draw]], sampling: Sampling, error: float) -> str | None:
    allowed = _SAMPLERS_ROUNDING + 2 * error  # One token may rise while its rival falls.
    out = [(label, step) for label, row in rows.items() for step, each in enumerate(row, 1) if each.excess > allowed]
    if not out:
        return None
    total, (label, step) = sum(map(len, rows.values())), out[0]
    return f"{len(out)} of {total} draws are tokens that {named(sampling)} rules out, first in {label}, step {step}"


def named(sampling: Sampling) -> str:
    least = f", min_p {sampling.min_p:g}" if sampling.min_p else ""
    return f"temperature {sampling.temperature:g}, top_k {sampling.top_k or 'off'}, top_p {sampling.top_p:g}{least}"
