"""A sampler is compared exactly where it shows its draws, and any other is given enough of them."""

import functools
from dataclasses import replace

import numpy
import pytest
import torch
import transformers

from gaudi_models.engines.registry import Capabilities
from gaudi_models.suite.cases.case import Case
from gaudi_models.suite.evidence import DRAWS
from gaudi_models.suite.gates.outputs.draws import draw_from, judge_draws
from gaudi_models.suite.gates.outputs.expected import expected_for
from gaudi_models.suite.reference.model import load_reference
from gaudi_models.suite.reference.passes import score
from gaudi_models.suite.samples.specs import TINY

CHAT = Case(TINY["llama"], workload="chat")
TRIALS = 100


@pytest.mark.parametrize(
    ("fault", "setting"),
    [
        ("top_k_ignored", "top_k 2"),
        ("top_p_ignored", "top_p 0.5"),
        ("min_p_ignored", "min_p 0.4"),
        ("temperature_three_percent_high", "temperature 1.6"),
        ("temperature_last", "temperature 2.5"),
        ("penalty_after_the_filters", "repetition penalty"),
    ],
)
def test_our_own_sampler_is_compared_exactly(suite, fault, setting):
    outcome = suite.with_fault(f"tests.suite.edge_faults:{fault}").check_outputs(CHAT)
    assert outcome.evidence.symptoms == [DRAWS], outcome.summary
    assert any(
        setting in line and "its own logits and seed" in line
        for line in [outcome.summary, *outcome.details.splitlines()]
    )


@pytest.fixture(scope="module")
def alarms(suite):
    """Counts the failures of a sampler that changes its settings. It draws at the steps of the stored chats."""
    scenario, model = suite.scenario(CHAT), load_reference(CHAT.spec.files())
    [stored], _ = suite.references.requests(scenario)
    steps = torch.cat([score(model, row.prompt_token_ids, row.token_ids)[0] for row in stored.rows]).double()
    repeats = {}
    for asked in expected_for(scenario, suite.references, Capabilities(forces_sampled=False)):
        sampling = replace(asked.request.sampling, seed=0)
        repeats[sampling] = repeats.get(sampling, 0) + len(asked.request.prompts) // len(stored.rows)
    draw = functools.cache(lambda step, token, sampling: draw_from(steps[step].numpy(), token, sampling))

    def fails(asked, change, generator):
        used, scores = change(asked), steps
        for warper in (
            transformers.TemperatureLogitsWarper(float(used.temperature)),
            transformers.TopKLogitsWarper(used.top_k or steps.shape[1]),
            transformers.TopPLogitsWarper(used.top_p),
            transformers.MinPLogitsWarper(used.min_p),
        ):
            scores = warper(None, scores)
        tokens = torch.multinomial(scores.softmax(-1), repeats[asked], True, generator=generator)
        draws = [draw(step, token, asked) for (step, _), token in numpy.ndenumerate(tokens.numpy())]
        return judge_draws({"row": draws}, asked, steps.shape[1])

    def count(change):
        generator = torch.Generator().manual_seed(0)
        return sum(any(fails(asked, change, generator) for asked in reversed(repeats)) for _ in range(TRIALS))

    return count


@pytest.mark.nightly
@pytest.mark.parametrize(
    "change",
    [
        pytest.param(lambda asked: replace(asked, top_k=None), id="top_k ignored"),
        pytest.param(lambda asked: replace(asked, top_p=1.0), id="top_p ignored"),
        pytest.param(lambda asked: replace(asked, min_p=0.0), id="min_p ignored"),
        pytest.param(lambda asked: replace(asked, temperature=asked.temperature * 1.15), id="15% warm"),
        pytest.param(lambda asked: replace(asked, temperature=asked.temperature * 0.85), id="15% cold"),
    ],
)
def test_any_other_sampler_is_caught_95_times_in_100(alarms, change):
    print(caught := alarms(change), "of", TRIALS)
    assert caught >= 95


@pytest.mark.nightly
def test_a_right_sampler_is_never_failed(alarms):
    assert alarms(lambda asked: asked) == 0
