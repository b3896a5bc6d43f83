"""The tests on a sampler's draws, against made-up samplers."""

import numpy
import pytest

from gaudi_models.engines.protocol import ObservedRow
from gaudi_models.request import Sampling
from gaudi_models.suite.baseline import ReferenceRow
from gaudi_models.suite.gates.draws import judge_draws

VOCABULARY, STEPS = 5000, 768
SHARES = numpy.arange(1, VOCABULARY + 1) ** -2.5 / (numpy.arange(1, VOCABULARY + 1) ** -2.5).sum()
TOP = dict(enumerate(numpy.log(SHARES[:20])))


def verdict(tokens, sampling):
    reference = ReferenceRow([1], tokens, "", "length", {}, [TOP] * STEPS)
    observed = ObservedRow(tokens, "length", [list(TOP.values())] * STEPS, tokens, list(numpy.log(SHARES[tokens])))
    return judge_draws([reference], [observed], sampling, VOCABULARY)


def draws(seed, top_k):
    shares = SHARES[:top_k] / SHARES[:top_k].sum()
    return numpy.random.RandomState(seed).choice(len(shares), STEPS, p=shares).tolist()


@pytest.mark.parametrize("top_k", [None, 8])
def test_a_right_sampler_passes_on_every_seed(top_k):
    assert [seed for seed in range(40) if verdict(draws(seed, top_k), Sampling(top_k=top_k))] == []


@pytest.mark.parametrize(("top_k", "wild", "reason"), [(None, [4000] * 4, "wild tokens"), (8, [8], "rules out")])
def test_a_few_wild_draws_fail(top_k, wild, reason):
    assert reason in verdict(wild + draws(0, top_k)[len(wild) :], Sampling(top_k=top_k))
