"""The gates' arithmetic, on made-up figures. Nothing here is timed."""

from dataclasses import replace

import pytest

from gaudi_models.engines.measures import Answer
from gaudi_models.engines.protocol import ObservedRow
from gaudi_models.errors import GaudiModelsError
from gaudi_models.suite.gates.outputs.rows import judge_row
from gaudi_models.suite.gates.scores import judge_scores
from gaudi_models.suite.reference.limits import Limits, Noises
from gaudi_models.suite.results import Status, exit_status
from gaudi_models.suite.store.formats import Noise, Origin, ReferenceRow, ScoreBaseline

TOP = {7: -0.5, 8: -1.5}
REFERENCE = ReferenceRow([1], [7] * 4, "", "length", {"bfloat16": Noise(1e-3, 1e-2, [])}, [TOP] * 4)
HEALTHY = ObservedRow([7] * 4, "length", [[-0.5, -1.5]] * 4, [7] * 4, [-0.5] * 4)


def finding(observed, reference=REFERENCE):
    return judge_row(reference, observed, Limits(mean=1e-3, step=1e-2), "bfloat16", greedy=True).finding


def with_step(step, logprobs):
    steps = [logprobs if index == step else each for index, each in enumerate(HEALTHY.logprobs)]
    return replace(HEALTHY, logprobs=steps, chosen_logprobs=[each[0] for each in steps])


def test_a_healthy_row_passes():
    assert finding(HEALTHY) is None


@pytest.mark.parametrize("logprobs", [[-0.9, -1.0], [float("nan")] * 2, [-float("inf")] * 2])
def test_one_bad_step_is_found(logprobs):
    assert finding(with_step(2, logprobs)).step == 2


def test_a_small_error_at_every_step_fails_the_mean():
    assert "mean" in finding(replace(HEALTHY, logprobs=[[-0.45, -1.6]] * 4, chosen_logprobs=[-0.45] * 4)).reason


def test_a_near_tie_between_experts_excuses_its_own_step_alone():
    reference = replace(REFERENCE, noise={"bfloat16": Noise(1e-3, 1e-2, [0, 0, 0.1, 0])})
    assert finding(with_step(2, [-0.9, -1.0]), reference) is None
    assert finding(with_step(1, [-0.9, -1.0]), reference).step == 1


def test_wide_ties_excuse_one_step_of_a_short_row_and_no_second():
    reference = replace(REFERENCE, noise={"bfloat16": Noise(1e-3, 1e-2, [0] * 4, wide_routing=[0, 0.1, 0.1, 0])})
    once = with_step(2, [-0.9, -1.0])
    assert finding(once, reference) is None
    assert finding(with_step(0, [-0.9, -1.0]), reference).step == 0
    twice = replace(once, logprobs=[once.logprobs[step] for step in (0, 2, 2, 3)])
    assert "KL" in finding(replace(twice, chosen_logprobs=[each[0] for each in twice.logprobs]), reference).reason


def test_a_near_tie_may_fall_either_way_and_a_clear_lead_may_not():
    def chosen_second(top):
        observed = ObservedRow([7] * 4, "length", [list(top.values())] * 4, [7, 9, 7, 7], [0.0] * 4)
        return finding(observed, replace(REFERENCE, top_logprobs=[top] * 4))

    assert chosen_second({7: -1.0, 9: -1.02}) is None
    assert "chose token 9, and the reference chose 7" in chosen_second({7: -0.5, 8: -1.5}).reason


def test_a_reference_that_overflows_sets_no_limit():
    reference = replace(REFERENCE, noise={"float16": Noise(float("inf"), float("inf"), [])})
    with pytest.raises(GaudiModelsError, match="NaN or Inf in float16"):
        Noises([reference], "float16").limits(reference)


def test_a_wrong_stop_reason_fails():
    assert "(stop)" in finding(replace(HEALTHY, finish_reason="stop")).reason


def scores(lost, count=100):
    def answers(wrong, count):
        return {"task": [Answer(str(n), {"acc": n >= wrong}, [-1.0], 0.01) for n in range(count)]}

    return judge_scores(ScoreBaseline(Origin("", "", "", {}), answers(0, 100)), answers(lost, count), "bfloat16")


def test_lm_eval_fails_at_the_drop_that_it_says_it_can_detect():
    assert "smallest detectable drop: 8.0 points" in scores(lost=0).details
    assert (scores(lost=7).status, scores(lost=8).status) == (Status.PASS, Status.REGRESSION)


def test_questions_that_the_reference_lacks_are_not_judged():
    with pytest.raises(GaudiModelsError, match="holds 100 of these 101"):
        scores(lost=0, count=101)


@pytest.mark.parametrize(
    ("statuses", "expected"),
    [
        ([Status.PASS, Status.NOT_RUN], 0),
        ([Status.INCONCLUSIVE, Status.ERROR, Status.REGRESSION], 1),
        ([Status.PASS, Status.INCONCLUSIVE], 2),
        ([Status.NOT_RUN], 2),
        ([], 2),
    ],
)
def test_exit_status(statuses, expected):
    assert exit_status(statuses) == expected
