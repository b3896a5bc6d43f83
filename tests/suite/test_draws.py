"""The tests on a sampler's draws, against made-up samplers."""

import numpy
import pytest
import torch
import transformers

from gaudi_models.base.request import Sampling
from gaudi_models.engines.protocol import ObservedRow
from gaudi_models.suite.gates.outputs.draws import beyond_top_k, draw_from, forced_draws, judge_draws
from gaudi_models.suite.store.formats import ReferenceRow

VOCABULARY, STEPS = 5000, 768
SHARES = numpy.arange(1, VOCABULARY + 1) ** -2.5 / (numpy.arange(1, VOCABULARY + 1) ** -2.5).sum()
TOP = dict(enumerate(numpy.log(SHARES[:20])))


def forced(tokens, sampling):
    reference = ReferenceRow([1], tokens, "", "length", {}, [TOP] * STEPS)
    observed = ObservedRow(tokens, "length", [list(TOP.values())] * STEPS, tokens, list(numpy.log(SHARES[tokens])))
    rows = {"row 1": forced_draws(reference, observed, sampling)}
    return "; ".join(judge_draws(rows, sampling, VOCABULARY) + beyond_top_k([observed], sampling))


def replayed(tokens, sampling):
    known = {token: draw_from(numpy.log(SHARES), token, sampling) for token in set(tokens)}
    return "; ".join(judge_draws({"row 1": [known[token] for token in tokens]}, sampling, VOCABULARY))


def draws(seed, temperature=1.0, top_k=None, top_p=1.0):
    """By transformers' own filters."""
    scores = torch.tensor(SHARES).log()[None] / temperature
    for warper in (transformers.TopKLogitsWarper(top_k or VOCABULARY), transformers.TopPLogitsWarper(top_p)):
        scores = warper(None, scores)
    return numpy.random.RandomState(seed).choice(VOCABULARY, STEPS, p=scores.softmax(-1)[0].numpy()).tolist()


@pytest.mark.parametrize(
    ("judge", "filters"),
    [
        (forced, {}),
        (forced, {"top_k": 8}),
        (replayed, {"temperature": 0.05}),
        (replayed, {"temperature": 2.0}),
        (replayed, {"temperature": 0.7, "top_p": 0.99}),
        (replayed, {"temperature": 3.0, "top_k": 50, "top_p": 0.8}),
        (replayed, {"top_k": 1}),
    ],
)
def test_a_right_sampler_passes_on_every_seed(judge, filters):
    assert [seed for seed in range(40) if judge(draws(seed, **filters), Sampling(**filters))] == []


@pytest.mark.parametrize(
    ("judge", "filters", "wild", "reason"),
    [
        (forced, {}, [4000] * 4, "wild tokens"),
        (forced, {"top_k": 8}, [8], "rules out"),
        (replayed, {"temperature": 0.7}, [4000] * 2, "wild tokens"),
        (replayed, {"top_p": 0.9}, [30], "rules out, first in row 1, step 1"),
        (replayed, {"temperature": 2.0, "top_k": 50}, [60], "rules out"),
    ],
)
def test_a_few_wild_draws_fail(judge, filters, wild, reason):
    assert reason in judge(wild + draws(0, **filters)[len(wild) :], Sampling(**filters))


@pytest.mark.parametrize("temperature", [0.01, 0.7, 1.5])
def test_another_temperature_fails(temperature):
    assert "lean to" in replayed(draws(0, temperature, top_p=0.99), Sampling(top_p=0.99))
