"""Adapters that PEFT itself made and saved."""

import pytest
import torch
from safetensors.torch import load_file, save_file

import gaudi_models
from gaudi_models.base.request import BeamSearch, Request
from gaudi_models.errors import CheckpointError
from gaudi_models.inputs.checkpoint import Checkpoint
from gaudi_models.inputs.text import load_tokenizer
from gaudi_models.inputs.transformers_compat import is_version_4
from gaudi_models.runtime.models.checkpoint import DecoderCheckpoint
from gaudi_models.suite.reference.model import load_reference
from gaudi_models.suite.reference.passes import score
from gaudi_models.suite.results import NotRun
from gaudi_models.suite.samples.specs import TINY, TINY_GPTQ
from tests.helpers import CACHE_MODES, PROMPTS, edit_json, load_engine

TOKENS = torch.tensor([PROMPTS[1]])
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj", "qkv_proj", "kv_b_proj", "kv_a_proj_with_mqa"]


def adapted(family, config, folder):
    """PEFT's model, after what stands in for training."""
    import peft  # which takes seconds, so not while pytest collects

    torch.manual_seed(0)
    model = peft.get_peft_model(
        load_reference(TINY[family].checkpoint()), peft.get_peft_config(config | {"task_type": "CAUSAL_LM"})
    )
    with torch.no_grad():
        for weight in (weight for weight in model.parameters() if weight.requires_grad):
            weight += torch.randn_like(weight) / 16
    model.eval().save_pretrained(folder)
    return model


def lora(**settings):
    return {"peft_type": "LORA", "r": 4, "lora_alpha": 6, "target_modules": ATTENTION} | settings


def prefix(**settings):
    return {"peft_type": "PREFIX_TUNING", "num_virtual_tokens": 5} | settings


def assert_same_logits(family, theirs, folder):
    base = TINY[family].checkpoint().folder
    wanted = theirs(input_ids=TOKENS, attention_mask=torch.ones_like(TOKENS)).logits
    found, plain = (
        gaudi_models.from_pretrained(base, device="cpu", peft_model=each)(TOKENS) for each in (folder, None)
    )
    assert (found.logits - wanted).abs().max() < 5e-3 < 0.1 < (plain.logits - wanted).abs().max()


@pytest.mark.parametrize("family", TINY)
@pytest.mark.parametrize("config", [lora, prefix])
def test_each_family(family, config, tmp_path):
    if config is prefix and not TINY[family].takes_a_prefix:
        adapted("llama", config(), tmp_path)
        with pytest.raises(CheckpointError, match="caches a latent"):
            load_engine(TINY[family].checkpoint().folder, adapter=str(tmp_path))
        return
    theirs = adapted(family, config(), tmp_path)
    if (family, config) == ("gemma2", prefix) and is_version_4():
        with pytest.raises(NotRun, match="no reference"):
            load_reference(TINY[family].checkpoint(), adapter=str(tmp_path))
    else:
        assert_same_logits(family, theirs, tmp_path)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", lora(target_modules="all-linear", use_rslora=True)),
        ("llama", lora(use_dora=True)),
        ("llama", lora(rank_pattern={"q_proj": 2}, alpha_pattern={"layers.1.self_attn.v_proj": 20})),
        ("llama", lora(modules_to_save=["lm_head", "norm"], bias="all")),
        ("mistral", lora(target_modules=["embed_tokens", "lm_head"])),
        ("gemma", lora(target_modules=["lm_head"])),
        ("llama", lora(layers_to_transform=[1], exclude_modules=["o_proj"])),
        ("llama", lora(target_modules=r".*\.0\..*[qv]_proj")),
        ("llama", prefix(prefix_projection=True, encoder_hidden_size=16)),
    ],
    ids=[
        "rslora",
        "dora",
        "patterns",
        "whole_modules",
        "embeddings",
        "tied_head",
        "one_layer",
        "pattern",
        "projected_prefix",
    ],
)
def test_pefts_options(family, config, tmp_path):
    assert_same_logits(family, adapted(family, config, tmp_path), tmp_path)
    load_reference(TINY[family].checkpoint(), adapter=str(tmp_path))  # which must not refuse it


@pytest.mark.parametrize("mode", CACHE_MODES)
def test_virtual_tokens_serve_padded_rows_and_beams_in_every_cache_mode(mode, tmp_path):
    theirs = adapted("mistral", prefix(), tmp_path)
    engine = load_engine(TINY["mistral"].checkpoint().folder, adapter=str(tmp_path), **CACHE_MODES[mode])
    for prompt, row in zip(PROMPTS, engine.generate(Request(PROMPTS, 20, search=BeamSearch(2))), strict=True):
        [wanted] = score(theirs, prompt, row.token_ids)
        for step, top in zip(wanted, row.top_logprobs, strict=True):
            assert step[list(top)].tolist() == pytest.approx(list(top.values()), abs=1e-3)


@pytest.mark.parametrize(
    ("config", "base", "changes", "reason"),
    [
        (lora, TINY["gemma"], {}, "trained on another model"),
        (prefix, TINY["gemma"], {}, "trained on another model"),
        (lora, TINY_GPTQ["llama"], {}, "quantised with GPTQ"),
        (lora, TINY["llama"], {"peft_type": "IA3"}, "peft_type"),
        (lora, TINY["llama"], {"layer_replication": [[0, 1]]}, "layer_replication.* is not supported"),
        (lora, TINY["llama"], {"init_lora_weights": "pissa"}, "changed the base weights"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(config, base, changes, reason, tmp_path):
    adapted("llama", config(), tmp_path)
    edit_json(tmp_path / "adapter_config.json", **changes)
    with pytest.raises(CheckpointError, match=reason):
        load_engine(base.checkpoint().folder, adapter=str(tmp_path))


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("config", "changes", "extra", "named"),
    [
        (lora, {"target_modules": ATTENTION[:3]}, None, "o_proj"),
        (lora, {"target_modules": [*ATTENTION, "up_proj"]}, None, "up_proj"),
        (lora, {"layers_to_transform": [0]}, None, "layers.1"),
        (lora, {}, "base_model.model.model.layers.9.self_attn.q_proj.lora_A.weight", "layers.9"),
        (prefix, {}, "base_model.lm_head.weight", "lm_head"),
    ],
)
def test_an_adapters_tensors_must_be_those_of_its_config(config, changes, extra, named, tmp_path):
    adapted("llama", config(), tmp_path)
    edit_json(tmp_path / "adapter_config.json", **changes)
    checkpoint, path = TINY["llama"].checkpoint(), tmp_path / "adapter_model.safetensors"
    if extra:
        save_file(load_file(path) | {extra: torch.ones(259, checkpoint.config.hidden_size)}, path)
    with pytest.raises(CheckpointError, match=named):
        load_engine(checkpoint.folder, adapter=str(tmp_path))
    with pytest.raises(CheckpointError, match=named):
        load_reference(checkpoint, adapter=str(tmp_path))


def test_a_pickled_adapter_is_not_loaded(tmp_path):
    adapted("llama", lora(), tmp_path)
    (tmp_path / "adapter_model.safetensors").rename(tmp_path / "adapter_model.bin")
    with pytest.raises(CheckpointError, match="pickles"):
        load_engine(TINY["llama"].checkpoint().folder, adapter=str(tmp_path))


def test_saving_merges_lora_in(tmp_path):
    theirs = adapted("llama", lora(), tmp_path / "adapter")
    model = gaudi_models.from_pretrained(
        TINY["llama"].checkpoint().folder, device="cpu", peft_model=tmp_path / "adapter"
    )
    model.save_pretrained(tmp_path / "merged")
    merged = load_reference(DecoderCheckpoint(tmp_path / "merged"))
    torch.testing.assert_close(merged(TOKENS).logits, theirs(TOKENS).logits, atol=1e-3, rtol=0)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_shift_of_the_positions_changes_only_the_references_rounding_under_a_prefix(family, tmp_path):
    exact, shifted = score(adapted(family, prefix(), tmp_path), PROMPTS[1], PROMPTS[0], shifts=(0, 20))
    assert 0 < (exact - shifted).abs().max() < 1e-3


def resized(family, rows, folder, with_tables=True, **settings):
    """PEFT's model of an adapter that was trained after two tokens were added."""
    import peft

    checkpoint = TINY[family].files()
    model, tokenizer = load_reference(checkpoint), load_tokenizer(checkpoint)
    tokenizer.add_tokens(["<speaker>", "<listener>"], special_tokens=True)
    model.resize_token_embeddings(rows, mean_resizing=False)
    config = peft.get_peft_config(lora(task_type="CAUSAL_LM", init_lora_weights=False, **settings))
    model = peft.get_peft_model(model, config).eval()
    model.save_pretrained(folder, save_embedding_layers=with_tables)
    tokenizer.save_pretrained(folder)
    return model


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("family", "rows", "settings"),
    [
        ("llama", 261, {}),
        ("llama", 250, {}),  # Resizing to the tokenizer can also shorten a padded table.
        ("llama", 261, {"modules_to_save": ["embed_tokens", "lm_head"]}),
        ("llama", 264, {"target_modules": ["embed_tokens", "lm_head"]}),
        ("gemma", 320, {}),
        ("gemma", 261, {"modules_to_save": ["embed_tokens", "lm_head"], "with_tables": False}),
    ],
)
def test_an_adapter_that_resized_the_vocabulary(family, rows, settings, tmp_path):
    theirs, tokens = resized(family, rows, tmp_path / "lora", **settings), torch.tensor([[1, 7, rows - 1, 9]])
    base, wanted = TINY[family].files(), theirs(input_ids=tokens).logits
    ours = gaudi_models.from_pretrained(base.folder, device="cpu", peft_model=tmp_path / "lora")
    ours.save_pretrained(tmp_path / "saved")
    saved = Checkpoint(tmp_path / "saved")
    for model in (ours, load_reference(saved), load_reference(base, adapter=str(tmp_path / "lora"))):
        torch.testing.assert_close(model(tokens).logits, wanted, atol=1e-3, rtol=0)
    assert load_tokenizer(saved).convert_tokens_to_ids("<listener>") == 260


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_added_tokens_with_no_rows_in_the_head_are_named(tmp_path):
    resized("llama", 261, tmp_path, with_tables=False, modules_to_save=["embed_tokens"])
    with pytest.raises(CheckpointError, match=r"adds 2 tokens .* rows of lm_head"):
        load_engine(TINY["llama"].files().folder, adapter=str(tmp_path))
