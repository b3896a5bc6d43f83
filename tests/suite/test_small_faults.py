"""The test of direction sees small faults and no healthy rounding, and a case says what it could have seen."""

import re
from dataclasses import replace

import numpy
import pytest

from gaudi_models.suite.cases.case import Case
from gaudi_models.suite.evidence import NUMBERS
from gaudi_models.suite.gates.outputs.gate import output_case
from gaudi_models.suite.gates.outputs.leaning import listed_errors
from gaudi_models.suite.reference.directions import directions_of, moves
from gaudi_models.suite.reference.limits import STEP_FACTOR, Noises
from gaudi_models.suite.reference.model import load_reference
from gaudi_models.suite.reference.passes import score
from gaudi_models.suite.results import Status
from gaudi_models.suite.samples.specs import TINY, custom_spec
from gaudi_models.suite.store.tables import packed, unpacked
from tests.detection import healthy

FAULTS = "tests.suite.edge_faults"


def with_rows(suite, case, change):
    found = output_case(suite.scenario(case), suite.references, suite.workers)
    found.stored = [replace(request, rows=list(map(change, request.rows))) for request in found.stored]
    del found.expected
    return found


@pytest.mark.parametrize(
    ("fault", "named"),
    [
        ("mlp_1_three_percent_large", r"MLP of layer 1 were scaled by \+(2\.[5-9]|3\.\d)%"),
        ("attention_0_two_percent_small", r"attention of layer 0 were scaled by -(1\.[5-9]|2\.\d)%"),
    ],
)
def test_a_part_that_is_a_little_off_is_named_from_the_outputs(suite, fault, named):
    outcome = suite.with_fault(f"{FAULTS}:{fault}").check_outputs(Case(TINY["llama"]))
    assert (outcome.status, outcome.evidence.symptoms) == (Status.REGRESSION, [NUMBERS])
    assert re.search(named, f"{outcome.summary}\n{outcome.details}")


@pytest.mark.parametrize("rounding", [healthy.SPLIT, healthy.TWICE])
@pytest.mark.parametrize("family", ["gemma", "qwen2_moe"])
def test_another_healthy_rounding_passes(suite, family, rounding):
    usual, other = (suite.with_fault(each).check_outputs(Case(TINY[family])) for each in (None, rounding))
    assert other.status is Status.PASS, other.summary
    assert other.evidence.accuracy.load > usual.evidence.accuracy.load


def test_a_pass_says_the_smallest_fault_that_it_would_have_seen(suite):
    rounded, exact = (suite.check_outputs(Case(TINY["llama"], dtype=each)) for each in ("bfloat16", "float32"))
    assert re.search(r"it would see one attention 1\.\d% off or one MLP 1\.\d% off$", rounded.summary)
    assert re.search(r"one MLP 0\.0\d+% off$", exact.evidence.visible)


def test_a_baseline_without_directions_keeps_its_narrower_limits_and_says_so(suite):
    def bare(row):
        return replace(row, directions={}, noise={name: replace(each, rerun=None) for name, each in row.noise.items()})

    case = with_rows(suite, Case(TINY["llama"]), bare)
    new, old, bare_rows = suite.check_outputs(Case(TINY["llama"])), case.run(), case.stored[0].rows
    assert old.status is Status.PASS
    worst = max(row.noise["bfloat16"].worst for row in bare_rows)
    assert Noises(bare_rows, "bfloat16").limits(bare_rows[0]).step == STEP_FACTOR * worst
    assert old.evidence.accuracy.load > new.evidence.accuracy.load
    assert ("no directions" in old.evidence.judged.reasons[0], new.evidence.judged.reasons) == (True, [])


def test_a_limit_too_wide_for_garbage_is_no_pass(suite):
    case = Case(TINY["qwen2"], "eager", softmax="bf16")
    for fault in (None, "tests.detection.plants:scale_applied_twice"):
        outcome = suite.with_fault(fault).check_outputs(case)
        assert (outcome.status, outcome.summary[:10]) == (Status.NOT_RUN, "not judged")
    assert suite.with_fault("tests.faults:layer_raises").check_outputs(case).status is Status.REGRESSION


def test_near_ties_between_experts_do_not_excuse_every_step(suite):
    def tied(row):
        noise = replace(row.noise["bfloat16"], routing=[50.0] * len(row.token_ids))
        return replace(row, directions={}, noise={"bfloat16": noise})

    right, wrong = (
        with_rows(suite.with_fault(fault), Case(TINY["mixtral"]), tied).run()
        for fault in (None, "tests.detection.plants:scale_applied_twice")
    )
    assert right.status is Status.PASS
    assert wrong.summary.startswith("three steps in four have a KL of")


def test_layers_share_directions_past_the_budget_and_skipping_layers_changes_none(make_tiny):
    model = load_reference(custom_spec(str(make_tiny("gemma2", num_hidden_layers=8))).files())
    assert [each.name for each in directions_of(model, 8)][:3] == [
        "attention of layers 0 to 1",
        "MLP of layers 0 to 1",
        "attention of layers 2 to 3",
    ]

    def scored():
        return score(model, [5, 6], [7, 8])[0]

    every = directions_of(model, 16)
    found = dict(moves(model, every, scored, scored()))
    [(name, alone)] = moves(model, [every[9]], scored, scored())
    numpy.testing.assert_allclose(found[name], alone, atol=1e-3)
    assert min(move.abs().max() for move in found.values()) > 0.1  # A scale before Gemma 2's norm would have no effect.


def test_tokens_at_the_end_of_a_list_bring_no_lean():
    random, exact = numpy.random.RandomState(0), -numpy.linspace(1, 4, 40)
    errors = []
    for found in exact + random.normal(0, 0.1, (2000, 40)):
        listed = {token: found[token] for token in numpy.argsort(-found)[:20]}
        errors.append(listed_errors(dict(enumerate(exact[:20])), listed, min(listed.values())))
    counted = numpy.ma.masked_invalid(errors)
    assert numpy.abs(counted.mean(0)[counted.count(0) > 1000]).max() < 0.01


def test_a_table_keeps_each_figure_to_an_eighth():
    figures = numpy.array([[-300.0, 300.0, 0.003, -0.003]])
    numpy.testing.assert_allclose(unpacked(packed(figures + 5), 4), figures, rtol=1 / 8)


def test_scores_that_are_rounded_beyond_any_verdict_are_not_taken_for_a_scaled_part(suite):
    case = Case(TINY["qwen2_moe"], "flash_causal", False, softmax="fast", hpu_mode="lazy", emulated_card="gaudi2")
    assert (outcome := suite.check(case)).status is Status.NOT_RUN, outcome.summary
