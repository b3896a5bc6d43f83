"""Gate 1 for a sampler whose logits and random numbers are known: each draw must be the one that ours makes.

Ours shares no code with an engine's. It applies the repetition penalty, the temperature, top_k, top_p and min_p,
in that order, in float64. The filters by entropy and by a fixed cut come last.
"""

import random
from collections.abc import Collection
from dataclasses import asdict, replace

import numpy
from scipy.special import entr, softmax

from gaudi_models.base.request import Penalties, Processors, Request, Sampling
from gaudi_models.engines.workers import jobs
from gaudi_models.suite.gates.outputs.draws import Logprobs, named

_ROWS, _STEPS, _PROMPT_TOKENS = 6, 10, 12
_SLACK = 1e-4  # of probability; an engine sums in float32
# Each setting binds when it stands alone, and in the last another order would draw other tokens.
_TRIALS = (
    (Sampling(seed=11), None),
    (Sampling(1.6, seed=12), None),
    (Sampling(top_k=2, seed=13), None),
    (Sampling(top_p=0.5, seed=14), None),
    (Sampling(min_p=0.4, seed=15), None),
    (Sampling(1.5, 20, seed=17), Penalties(processors=Processors(typical_p=0.5))),
    (Sampling(top_p=0.9, seed=18), Penalties(processors=Processors(epsilon_cutoff=0.05))),
    (Sampling(seed=19), Penalties(1.8, processors=Processors(eta_cutoff=0.3))),
    (Sampling(2.5, 12, 0.7, 16, 0.25), Penalties(repetition=1.8)),
)


def trials(request: Request) -> list[Request]:
    """Returns short requests on the ends of this one's prompts. The last has all of its rows."""
    prompts = [prompt[-_PROMPT_TOKENS:] for prompt in request.prompts]
    few = Request(prompts[:_ROWS], _STEPS, pad_token_id=request.pad_token_id)
    found = [replace(few, sampling=sampling, penalties=penalties) for sampling, penalties in _TRIALS]
    return [*found, replace(found[-1], prompts=prompts, max_new_tokens=2)] if len(prompts) > _ROWS else found


def compare_draws(setup: jobs.Setup, requests: list[Request]) -> list[str]:
    """Runs in a rank, since the logits are too many to send. Returns what is wrong."""
    engine = jobs.loaded.warm_engine(setup)
    steps = ([(logits.double().numpy(), tokens) for logits, tokens in engine.draws(each)] for each in requests)
    return list(filter(None, map(wrong_draws, requests, steps)))


def wrong_draws(request: Request, steps: list[tuple[Logprobs, list[int]]]) -> str | None:
    assert request.sampling
    numbers, texts, wrong = random.Random(request.sampling.seed), [set(each) for each in request.prompts], []
    for step, (logits, tokens) in enumerate(steps, 1):
        for row, (text, token) in enumerate(zip(texts, tokens, strict=True)):
            number = numbers.randint(1, 2**24) / 2**24
            if numpy.isfinite(logits[row]).any() and (shares := _shares(logits[row], text, request)) is not None:
                ends = shares.cumsum()
                is_right = 0 <= token < len(shares) and shares[token] > 0
                if not (is_right and ends[token] - shares[token] - _SLACK <= number <= ends[token] + _SLACK):
                    wrong.append(f"row {row + 1}, step {step}: {token} for {numpy.searchsorted(ends, number)}")
            text.add(token)
    if not wrong:
        return None
    penalties = request.penalties or Penalties()
    given = {"repetition penalty": penalties.repetition, **asdict(penalties.processors or Processors())}
    idle = {"repetition penalty": 1, **asdict(Processors())}
    penalty = "".join(f", {name} {value:g}" for name, value in given.items() if value != idle[name])
    return (
        f"{len(wrong)} of {len(steps) * len(texts)} draws under {named(request.sampling)}{penalty} are not those that "
        f"its own logits and seed give, first in {wrong[0]}"
    )


def _shares(logits: Logprobs, seen: Collection[int], request: Request) -> Logprobs | None:
    """Returns each token's probability, or None if a tie or rounding could move a filter's edge."""
    sampling = request.sampling or Sampling()
    logits = logits.copy()
    if request.penalties:
        factor, again = request.penalties.repetition, [token for token in seen if 0 <= token < len(logits)]
        logits[again] *= numpy.where(logits[again] < 0, factor, 1 / factor)
    shares = softmax(logits / sampling.temperature)
    ranked = numpy.sort(shares)[::-1]
    edges = [kept := min(sampling.top_k or len(ranked), len(ranked))]
    if sampling.top_p < 1:
        totals = ranked[:kept].cumsum() / ranked[:kept].sum()
        if numpy.abs(totals - sampling.top_p).min() < _SLACK:
            return None
        edges.append(kept := int((totals < sampling.top_p).sum()) + 1)
    if sampling.min_p:
        if numpy.abs(ranked[:kept] / ranked[0] - sampling.min_p).min() < _SLACK:
            return None
        kept = int((ranked[:kept] >= sampling.min_p * ranked[0]).sum())
    if any(edge < len(ranked) and ranked[edge] > ranked[edge - 1] * (1 - _SLACK) for edge in edges):
        return None
    shares[shares < ranked[kept - 1]] = 0
    settings = request.penalties and request.penalties.processors
    return _last_filter(shares / shares.sum(), settings) if settings else shares / shares.sum()


def _last_filter(shares: Logprobs, settings: Processors) -> Logprobs | None:
    """Applies typical_p (Meister et al., 2023) or a cut (Hewitt et al., 2022). A trial has only one of them."""
    entropy = entr(shares).sum()
    if settings.typical_p < 1:
        with numpy.errstate(divide="ignore"):
            gaps = numpy.abs(-numpy.log(shares) - entropy)
        order = numpy.argsort(gaps)
        totals = shares[order].cumsum()
        edge = gaps[order[(totals < settings.typical_p).sum()]]
        is_unsure = numpy.abs(totals - settings.typical_p).min() < _SLACK or (abs(gaps - edge) < _SLACK).sum() > 1
        kept = gaps <= edge
    else:
        cut = settings.epsilon_cutoff or min(settings.eta_cutoff, settings.eta_cutoff**0.5 * numpy.exp(-entropy))
        is_unsure, kept = numpy.abs(shares / cut - 1).min() < _SLACK, shares >= min(cut, shares.max())
    return None if is_unsure else shares * kept / shares[kept].sum()
