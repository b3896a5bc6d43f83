"""With a drop that the user names, the lm-eval gate asks as many questions as it needs, and no more."""

from types import SimpleNamespace

import numpy
import pytest

from gaudi_models.engines.measures import Answer
from gaudi_models.suite.cases.case import Case
from gaudi_models.suite.cases.platform import Platform
from gaudi_models.suite.cases.selection import Selection
from gaudi_models.suite.gates import scores
from gaudi_models.suite.gates.sign_test import power
from gaudi_models.suite.results import Status
from gaudi_models.suite.samples.specs import SMALL
from gaudi_models.suite.store.formats import Origin, ScoreBaseline

DROP, ROWS = 4.0, 1100


@pytest.fixture
def gate(monkeypatch):
    """Returns the outcome for an engine that loses and gains these shares, and the rows that it was asked."""

    def answers(marks):
        return [Answer(str(number), {"acc": bool(mark)}, []) for number, mark in enumerate(marks)]

    def run(lost, gained, seed=0, stored_rows=ROWS):
        right = numpy.arange(ROWS) % 2 == 0
        flipped = numpy.random.RandomState(seed).uniform(size=ROWS) < 2 * numpy.where(right, lost, gained)
        baseline = ScoreBaseline(Origin("", "", "", {}), {"piqa": answers(right[:stored_rows])})
        stored, asked = SimpleNamespace(require=lambda *_: None, scores=lambda *_: baseline), []

        def call(job, setup, names, rows, shots, data):
            asked.append(rows)
            return [("a stand-in", {"piqa": answers((right ^ flipped)[:rows])})]

        monkeypatch.setattr(scores, "require_able", lambda *_: None)
        monkeypatch.setattr(scores, "ranks_for", lambda *_: (None, call))
        scenario = Platform(eval_drop=DROP).scenario(Case(SMALL["llama"], dtype="float32", eval_rows=ROWS))
        references = SimpleNamespace(stored=stored, checkpoint=lambda spec: None, eval_data=None)
        return scores.scores_gate(scenario, references, None), asked

    return run


def test_the_rows_follow_from_the_drop():
    selection = Selection(tiers=("small",), platform=Platform(eval_drop=DROP))
    assert {case.eval_rows for case in selection.eval_cases()} == {ROWS}
    assert "--eval-drop 4" in selection.platform.selector(selection.eval_cases()[0])
    assert power(DROP, 200) < 0.3 < 0.9 < power(DROP, ROWS, looks=3)


def test_it_stops_once_the_answer_is_clear(gate):
    (healthy, asked), (broken, asked_of_it) = gate(0, 0), gate(0.2, 0.02)
    assert (healthy.status, broken.status, asked, asked_of_it) == (Status.PASS, Status.REGRESSION, [200], [200])
    assert "a drop of 4 points is ruled out" in healthy.summary


def test_the_named_drop_is_seen_nine_times_in_ten_and_churn_alone_is_not(gate):
    assert sum(gate(0.06, 0.02, seed)[0].status is Status.REGRESSION for seed in range(40)) >= 36
    assert all(gate(0.01, 0.01, seed)[0].status is Status.PASS for seed in range(40))


def test_a_baseline_with_too_few_questions_gives_its_power_and_the_remedy(gate):
    outcome, asked = gate(0.04, 0.02, stored_rows=100)
    assert (outcome.status, asked) == (Status.PASS, [100])
    assert f"4 points {power(DROP, 100):.0%} of the time" in outcome.summary
    assert "--eval-drop 4" in outcome.details
