"""What only some families have."""

import pytest
import torch
import transformers

import gaudi_models
from gaudi_models.base.request import BeamSearch, Request
from gaudi_models.inputs.checkpoint import Checkpoint
from gaudi_models.suite.cases.case import Case
from gaudi_models.suite.reference.model import load_reference
from gaudi_models.suite.reference.passes import score
from gaudi_models.suite.results import Status
from gaudi_models.suite.samples.specs import TINY, custom_spec
from tests.formats.files import edit_tensors
from tests.helpers import CACHE_MODES, PROMPTS, edit_json, load_engine, transformers_tokens

TOKENS = torch.tensor([PROMPTS[1]])


@pytest.fixture
def multimodal(make_tiny):
    """A Gemma 3 with a vision tower, as transformers saves it."""
    folder = make_tiny("gemma3_text")
    text = load_reference(Checkpoint(folder))
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=text.config.to_dict(),
        vision_config=vision | {"image_size": 8, "patch_size": 4},
        mm_tokens_per_image=4,
    )
    whole = transformers.Gemma3ForConditionalGeneration(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.save_pretrained(folder)
    return folder


def test_gemma_3_with_a_vision_tower_runs_its_text_side_and_is_saved_whole(multimodal, tmp_path):
    expected = transformers_tokens(TINY["gemma3_text"].checkpoint().folder, PROMPTS, 12)
    assert load_engine(multimodal).generator.generate(Request(PROMPTS, 12)).token_ids == expected
    gaudi_models.from_pretrained(multimodal, device="cpu").save_pretrained(tmp_path / "saved")
    before, after = (load_reference(Checkpoint(each)).state_dict() for each in (multimodal, tmp_path / "saved"))
    torch.testing.assert_close(after, before)


@pytest.mark.nightly
def test_gemma_3_with_a_vision_tower_passes_each_kind_of_gate(multimodal, suite):
    spec = custom_spec(str(multimodal))
    cases = Case(spec, world_size=2), Case(spec, fp8="maxabs_hw"), Case(spec, "flash", False, "none", training="plain")
    for case in cases:
        assert (outcome := suite.check(case)).status is Status.PASS, (case.id, outcome.summary, outcome.details)


@pytest.mark.parametrize("mode", CACHE_MODES)
@pytest.mark.parametrize("search", [None, BeamSearch(2)])
def test_each_row_is_read_anew_as_it_outgrows_longropes_trained_length(make_tiny, mode, search):
    folder = make_tiny("phi3", original_max_position_embeddings=20)  # One row starts beyond it, and two cross it.
    engine, reference = load_engine(folder, **CACHE_MODES[mode]), load_reference(Checkpoint(folder))
    for prompt, row in zip(PROMPTS, engine.generate(Request(PROMPTS, 20, search=search)), strict=True):
        for wanted, top in zip(score(reference, prompt, row.token_ids)[0], row.top_logprobs, strict=True):
            assert list(top.values()) == pytest.approx(wanted[list(top)].tolist(), abs=1e-4)


@pytest.mark.parametrize("family", ["deepseek_v2", "deepseek_v3"])
def test_deepseeks_cache_holds_the_latent_alone(family):
    checkpoint = TINY[family].checkpoint()
    engine, settings = load_engine(checkpoint.folder), checkpoint.settings
    held = sum(each.nbytes for each in engine.model.allocate_cache(1, 10, engine.backend).tensors())
    assert held == 10 * 4 * settings["num_hidden_layers"] * (settings["kv_lora_rank"] + settings["qk_rope_head_dim"])


def test_the_layer_with_which_deepseek_drafts_tokens_is_passed_over(make_tiny):
    folder = make_tiny("deepseek_v3")
    expected = transformers_tokens(folder, PROMPTS, 4)
    edit_tensors(folder, lambda tensors: tensors.update({"model.layers.2.eh_proj.weight": torch.ones(4, 4)}))
    assert load_engine(folder).generator.generate(Request(PROMPTS, 4)).token_ids == expected


def test_granite_scales_a_callers_embeddings_as_transformers_does():
    checkpoint = TINY["granite"].files()
    ours, theirs = gaudi_models.from_pretrained(checkpoint.folder, device="cpu"), load_reference(checkpoint)
    embedded = theirs.get_input_embeddings()(TOKENS)
    torch.testing.assert_close(
        ours(inputs_embeds=embedded).logits, theirs(inputs_embeds=embedded).logits, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8192, "attn_factor": 0.88},
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8192, "beta_fast": 0},
        {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 2.0, "high_freq_factor": 2.0},
        {"rope_type": "default", "mrope_section": [2, 2, 4]},
    ],
)
def test_rope_settings_that_transformers_only_warns_of_give_its_tokens(make_tiny, rope):
    folder = make_tiny("qwen3")
    edit_json(folder / "config.json", rope_scaling=rope)
    generator = load_engine(folder).generator
    assert generator.generate(Request(PROMPTS, 8)).token_ids == transformers_tokens(folder, PROMPTS, 8)
