"""The noise is rounding and nothing else, whatever the model does with positions and experts."""

from unittest.mock import patch

import pytest
import torch
import transformers

from gaudi_models.errors import GaudiModelsError
from gaudi_models.inputs.checkpoint import Checkpoint
from gaudi_models.suite.reference import passes, spill
from gaudi_models.suite.reference.choices import steered
from gaudi_models.suite.reference.forward import Span
from gaudi_models.suite.reference.limits import Noises
from gaudi_models.suite.reference.model import load_reference
from gaudi_models.suite.reference.routing import FLIPS, Routing
from gaudi_models.suite.reference.rows import ReferenceModel, Row, usual_shifts
from gaudi_models.suite.reference.traits import traits_of
from gaudi_models.suite.samples.specs import TINY
from gaudi_models.suite.store.formats import Noise, ReferenceRow
from tests.architectures.building import build
from tests.architectures.judging import PROMPTS, judged, opened, recorded

PROMPT, TOKENS = PROMPTS[0], list(range(50, 80))
LONGROPE = {"type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}


def nightly(*values):
    return [pytest.param(each, marks=pytest.mark.nightly) for each in values]


def measured(folder, precision, tokens=TOKENS):
    row = Row(PROMPT, tokens)
    ReferenceModel(Checkpoint(folder), "Reference").measure([row], {precision: usual_shifts(precision)})
    return row


@pytest.mark.parametrize("model_type", ["gpt2", "bloom", *nightly("mamba", "opt", "qwen2_5_vl", "llama4_text")])
def test_each_sample_is_another_rounding(model_type, tmp_path):
    model = load_reference(Checkpoint(build(model_type, tmp_path)))
    exact, one, other = passes.score(model, PROMPT, TOKENS, shifts=(0, 1, 7))
    assert all(0 < (a - b).abs().max() < 1e-3 for a, b in ((exact, one), (one, other)))


@pytest.mark.parametrize("family", ["qwen2", "qwen2_moe"])
def test_large_scores_are_not_taken_for_a_dependence_on_positions(family):
    traits = traits_of(load_reference(TINY[family].files()))
    assert (traits.shifts, traits.pieces) == (True, True)


def test_a_shift_is_confirmed_on_each_row(tmp_path, monkeypatch):
    def load(*arguments):  # Past the probe's text, this model doubles its positions.
        def stretch(_, given, named):
            positions = named.pop("position_ids") if "position_ids" in named else given[1]
            return (given[0], torch.where(positions > 40, 2 * positions, positions)), named

        (model := load_reference(*arguments)).model.rotary_emb.register_forward_pre_hook(stretch, with_kwargs=True)
        return model

    folder = build("llama", tmp_path)
    assert measured(folder, "float32").may_shift
    monkeypatch.setattr("gaudi_models.suite.reference.rows.load_reference", load)
    row = measured(folder, "float32")
    assert not row.may_shift
    assert row.rounding["float32"].max() < 1e-4


def test_longrope_reads_the_text_anew_past_its_threshold(tmp_path, monkeypatch):
    folder = build("phi3", tmp_path, original_max_position_embeddings=32, rope_parameters=None, rope_scaling=LONGROPE)
    model = load_reference(Checkpoint(folder))
    tokens = passes.greedy_tokens(model, [PROMPT], 20)[0]
    apart = [model(torch.tensor([PROMPT + tokens[:step]])).logits[0, -1].log_softmax(-1) for step in range(20)]
    assert [int(each.argmax()) for each in apart] == tokens
    torch.testing.assert_close(passes.score(model, PROMPT, tokens)[0], torch.stack(apart), atol=1e-4, rtol=0)
    assert measured(folder, "float32", tokens).rounding["float32"].max() < 1e-4
    monkeypatch.setattr(passes, "_LONGEST_WHOLE", 8)
    monkeypatch.setattr(passes, "_PIECE", 8)
    torch.testing.assert_close(passes.score(model, PROMPT, tokens)[0], torch.stack(apart), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "model_type", ["gpt2", *nightly("bamba", "deepseek_v3", "gemma3", "llama4", "qwen3_5", "mamba")]
)
def test_a_long_row_in_pieces_gives_the_same_figures(model_type, tmp_path, monkeypatch):
    model = load_reference(Checkpoint(build(model_type, tmp_path)))
    whole, tokens = passes.score(model, PROMPT, TOKENS), passes.greedy_tokens(model, [PROMPT], 4)
    monkeypatch.setattr(passes, "_LONGEST_WHOLE", 8)
    monkeypatch.setattr(passes, "_PIECE", 8)
    monkeypatch.setattr(spill, "_MOST_IN_MEMORY", 0)
    torch.testing.assert_close(passes.score(model, PROMPT, TOKENS), whole, atol=2e-4, rtol=0)
    assert passes.greedy_tokens(model, [PROMPT], 4) == tokens


@pytest.mark.parametrize("model_type", ["deepseek_v3", *nightly("deepseek_v2", "gpt_oss", "llama4_text", "phimoe")])
def test_near_ties_are_kept_apart_from_rounding(model_type, tmp_path):
    row = measured(build(model_type, tmp_path), "bfloat16", list(range(50, 150)))
    flips, rounding = row.flips["bfloat16"], row.rounding["bfloat16"]
    assert max(flips) > 10 * rounding.mean()
    assert sum(cost > 10 * rounding.mean() for cost in flips) < 0.7 * len(flips)


def test_held_routers_take_the_recorded_experts_whatever_their_scores(tmp_path):
    model = load_reference(Checkpoint(build("deepseek_v3", tmp_path)))
    assert {(each.width, each.count) for each in traits_of(model).choices} == {(4, 2), (2, 1), (8, 2)}
    (row := Row(PROMPT, TOKENS)).score_exactly(model)
    exact = passes.score(model, PROMPT, TOKENS)
    model.model.layers[1].mlp.gate.e_score_correction_bias.add_(torch.arange(8) / 4)  # It moves the choice alone.
    assert not torch.allclose(passes.score(model, PROMPT, TOKENS), exact, atol=0.01)
    with row.routing.held(model, 1, "float32"):
        torch.testing.assert_close(passes.score(model, PROMPT, TOKENS), exact)
    with steered(model, lambda *_: None):
        assert not torch.allclose(passes.score(model, PROMPT, TOKENS), exact, atol=0.01)


@pytest.mark.parametrize(("precision", "noise"), [("float32", 0.1), ("bfloat16", 2.0)])
def test_implausible_noise_gets_no_limit(precision, noise):
    row = ReferenceRow([1], [2], "", "length", {precision: Noise(noise, noise, [])}, [{2: 0.0}])
    with pytest.raises(GaudiModelsError, match=f"noise in {precision} is implausibly large"):
        Noises([row], precision).limits(row)


def test_a_model_that_reads_ahead_is_no_reference(tmp_path):
    rows = recorded(opened(build("llama", tmp_path / "llama")))
    with pytest.raises(GaudiModelsError, match="is not causal"):
        judged(build("bert", tmp_path / "bert", is_decoder=False), [rows])


@pytest.mark.nightly
def test_a_window_that_only_the_cache_knows_is_refused(tmp_path, monkeypatch):
    rows = recorded(opened(build("mistral", tmp_path)))
    mistral = transformers.models.mistral.modeling_mistral
    monkeypatch.setattr(mistral, "create_sliding_window_causal_mask", mistral.create_causal_mask)
    with pytest.raises(GaudiModelsError, match="disagrees with itself past its window"):
        judged(tmp_path, [rows])


def winners_tried(folder, exact, later=None):
    """Returns each copy's winners. A gap errs by 0.001, and `later` are the scores once earlier ties have flipped."""
    model = load_reference(Checkpoint(build("mixtral", folder, num_local_experts=6, num_experts_per_tok=2)))
    routing, choice, span = Routing(), next(iter(traits_of(model).choices)), Span(1, 0, 1, 0)
    routing._errors["bfloat16", choice] += torch.tensor([1e-6, 1])
    exact, later = (torch.tensor(each).expand(len(FLIPS), 1, 1, -1) for each in (exact, later or exact))
    with patch("gaudi_models.suite.reference.routing._routed", lambda _, steer: steer):
        routing.recorded(model)(choice, span, exact)
        winners = routing.flipped(model, range(len(FLIPS)), "bfloat16")(choice, span, later)
    return [frozenset(each.flatten().tolist()) for each in winners]


def test_each_outcome_of_a_tie_among_four_experts_is_tried(tmp_path):
    tried = set(winners_tried(tmp_path, [0.2003, 0.2002, 0.2001, 0.2, 0.1, 0.1]))
    assert tried - {frozenset({0, 1})} == {frozenset({kept, gainer}) for kept in (0, 1) for gainer in (2, 3)}


@pytest.mark.parametrize("later", [[0.4, 0.2, 0.2001, 0.1, 0.05, 0.05], [0.4, 0.25, 0.15, 0.1, 0.05, 0.05]])
def test_a_tie_flips_whatever_earlier_flips_did_to_it(tmp_path, later):
    assert winners_tried(tmp_path, [0.4, 0.2001, 0.2, 0.1, 0.05, 0.05], later)[0] == {0, 2}


@pytest.mark.parametrize(("deviations", "flips"), [(7, True), (11, False)])
def test_a_tie_is_as_wide_as_twice_the_noise_makes_it(tmp_path, deviations, flips):
    tried = winners_tried(tmp_path, [0.4, 0.2 * (1 + deviations / 1000), 0.2, 0.1, 0.05, 0.05])
    assert ({0, 2} in tried) == flips
