"""The gates beside the outputs gate: what cannot be judged is no pass, and each says what it judged."""

import math

import pytest
import torch

from gaudi_models.base.distance import NOT_FINITE
from gaudi_models.engines.measures import Answer, Batch, Cost, Recipe, Window
from gaudi_models.errors import GaudiModelsError
from gaudi_models.suite.cases.selection import CostLimits
from gaudi_models.suite.evidence import COST, GRADIENTS, NUMBERS, SCORES, SPEED, Judged
from gaudi_models.suite.gates import training
from gaudi_models.suite.gates.cost import judge_cost
from gaudi_models.suite.gates.scores import judge_scores
from gaudi_models.suite.gates.segmentation import judge_masks
from gaudi_models.suite.gates.throughput import rounds as throughput
from gaudi_models.suite.results import Status
from gaudi_models.suite.store.formats import Origin, ScoreBaseline


def cost(kl=0.2, rise=0.22, *more):
    return Cost([*(Window(str(n), kl, 0.76, 3 + rise, 3.0) for n in range(4)), *more], {}, {})


@pytest.mark.parametrize("ruined", [cost(kl=5.07), cost(rise=1), cost(0, 0, Window("4", 0, 1, math.nan, 3))])
@pytest.mark.parametrize("is_stored", [False, True])
def test_a_ruined_model_fails_even_against_its_own_cost(ruined, is_stored):
    outcome = judge_cost(ruined, ruined if is_stored else None, CostLimits(), "cpu")
    assert (outcome.status, outcome.evidence.sizes[COST] > 1) == (Status.REGRESSION, True)


def test_four_bits_meet_the_ceiling():
    outcome = judge_cost(cost(), None, CostLimits(), "cpu")
    assert (outcome.status, outcome.evidence.judged) == (Status.PASS, Judged(4, 2048))


def answers(count=4, loglikelihood=-1.0, drift=0.01):
    return [Answer(str(number), {"acc": True}, [loglikelihood, -2.0], drift) for number in range(count)]


def scored(found, precision="bfloat16", rows=0, stored=None):
    baseline = ScoreBaseline(Origin("", "", "", {}), {"a": stored or answers(), "b": answers()})
    return judge_scores(baseline, found, precision, rows)


@pytest.mark.parametrize(("found", "rows"), [({}, 0), ({"a": answers()}, 4), ({"a": answers(), "b": answers(1)}, 4)])
def test_missing_tasks_and_questions_are_no_pass(found, rows):
    assert scored(found, rows=rows).status is Status.ERROR


def test_questions_and_choices_are_counted():
    assert scored({"a": answers(2), "b": answers(2)}, rows=2).evidence.judged == Judged(4, 8)


@pytest.mark.parametrize("precision", ["bfloat16", "bfloat16_scores"])
def test_nan_loglikelihoods_fail_in_any_precision(precision):
    assert scored({"a": answers(loglikelihood=math.nan)}, precision).evidence.sizes == {SCORES: NOT_FINITE}


def test_a_reference_that_is_not_finite_judges_nothing():
    logits, curve = torch.ones(1, 2, 4, 4).cumsum(3), training.Curve([1.0], {"float16": [math.inf]})
    for judge in (
        lambda: scored({"a": answers()}, stored=answers(drift=math.inf)),
        lambda: judge_masks(logits * 9, logits, logits * math.nan, "cpu"),
        lambda: list(training.loss_errors([9.0], curve, "float16")),
    ):
        with pytest.raises(GaudiModelsError, match="NaN or Inf"):
            judge()
    with pytest.raises(ValueError, match="positive"):
        throughput.Threshold(math.nan, 0.01)


def test_nan_masks_have_no_finite_size():
    logits = torch.ones(1, 2, 4, 4).cumsum(3)
    evidence = judge_masks(logits * math.nan, logits, logits, "cpu").evidence
    assert (evidence.sizes, evidence.judged) == ({NUMBERS: NOT_FINITE}, Judged(1, 2))


def test_a_missing_gradient_fails():
    exact, recipe = (
        {"a": torch.ones(2), "b": torch.ones(2)},
        Recipe([Batch([[1]], [[1]], [[1]])], 2, 1),
    )
    errors = list(training.gradient_errors({"a": exact["a"]}, exact, dict.fromkeys(exact, 0.0), "float32"))
    evidence = training.judge_training(errors, recipe, "cpu").evidence
    assert (evidence.sizes, evidence.judged) == ({GRADIENTS: NOT_FINITE}, Judged(1, 2))


def test_a_slowdowns_size_grows_with_it():
    stored, _ = throughput.record_thresholds("", [[throughput.Timing(1, 1, 1)]])
    assert throughput.judge_throughput(stored, [[throughput.Timing(1, 3, 1)]]).evidence.sizes == {SPEED: 40}
