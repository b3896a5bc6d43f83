"""A question's choices share the work on whatever they have in common, and score as they would apart."""

import pytest

from gaudi_models.engines import ScoreRequest
from gaudi_models.runtime.generation.sharing import rows_of
from gaudi_models.suite.samples.specs import ODD, TINY
from tests.helpers import load_engine

CHOICES = [[7, 8, 9, 10], [7, 8, 11, 12, 13], [7, 8], [7, 8, 9, 14], [20] * 19, [], [30]]


def test_a_row_holds_each_shared_token_once():
    [row] = rows_of([([1, 2, 3], [4, 5, 6]), ([1, 2, 3], [4, 7, 8, 9]), ([1, 2, 3], [4, 5, 0])], 100)
    assert (row.tokens, row.positions) == ([1, 2, 3, 4, 5, 7, 8], [0, 1, 2, 3, 4, 4, 5])
    assert row.ends == [7, 7, 7, 7, 5, 7, 7]
    assert dict(row.choices) == {0: {-5: 4, -4: 5, -3: 6}, 2: {-5: 4, -4: 5, -3: 0}, 1: {-5: 4, -4: 7, -2: 8, -1: 9}}


def test_texts_stay_apart_if_their_tree_is_too_wide_or_saves_too_little():
    assert len(list(rows_of([([1, 2, 3], [4, 5]), ([1, 2, 3], [6, 7])], 4))) == 2
    assert len(list(rows_of([([1], [4] * 20), ([1], [6] * 20)], 100))) == 2


@pytest.mark.parametrize("spec", [*TINY.values(), ODD["gemma"], ODD["phi3"]], ids=lambda spec: spec.name)
def test_choices_score_together_as_each_does_alone(spec):
    """The contexts reach past each window, and past the lengths at which a rope changes."""
    engine = load_engine(spec.files().folder, attention="flash")
    pairs = [([3 + each % 40 for each in range(length)], choice) for length in (2, 21, 70) for choice in CHOICES]
    together, shared = engine.score(ScoreRequest(pairs, batch_size=16)), engine.generator.runner.positions
    alone = [engine.score(ScoreRequest([pair]))[0] for pair in pairs]
    assert [row.loglikelihood for row in together] == pytest.approx([row.loglikelihood for row in alone], abs=2e-3)
    assert [row.is_greedy for row in together] == [row.is_greedy for row in alone]
    assert shared < engine.generator.runner.positions - shared
