"""`save_pretrained` replaces only a saved model's own files, and copies only those that it knows by name."""

import json
import stat

import pytest
import torch
import transformers

import gaudi_models
from gaudi_models.errors import GaudiModelsError
from tests.api.pairs import TOKENS, assert_close, ours
from tests.models.test_adapters import adapted, lora


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def opened(folder, **keywords):
    return gaudi_models.from_pretrained(folder, device="cpu", **keywords)


def test_the_users_files_stay_and_no_private_file_is_copied(make_tiny, tmp_path):
    source, out = make_tiny("llama"), tmp_path / "out"
    private = {"hf_token.txt", "tokens.json", "notes.jinja", "tokenizer_secrets.py"}
    for name in private:
        (source / name).write_text("{}")
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    tokenizer.add_tokens(["<mine>"])
    tokenizer.chat_template = None
    tokenizer.save_pretrained(out)
    transformers.GenerationConfig(repetition_penalty=1.3).save_pretrained(out)
    for name in ("model_best.safetensors", "model.safetensors.bak", "model-00007-of-00009.safetensors"):
        (out / name).write_text("mine")
    before, model = contents(out), opened(source)
    model.generate(TOKENS, max_new_tokens=1)
    for size in ("300KB", "400KB", "5GB"):
        model.save_pretrained(out, max_shard_size=size)
    after = contents(out)
    assert before.items() <= after.items()
    assert after.keys() - before.keys() == {"config.json", "model.safetensors", ".gaudi-models-saved.json"}
    model.save_pretrained(tmp_path / "new")
    assert not private & contents(tmp_path / "new").keys()


def test_a_second_model_replaces_the_tokenizer_that_we_copied_but_not_one_that_was_edited(make_tiny, tmp_path):
    first, second, out = make_tiny("llama"), make_tiny("mistral"), tmp_path / "out"
    (first / "added_tokens.json").write_text("{}")
    (second / "tokenizer.json").write_text((second / "tokenizer.json").read_text() + "\n")
    opened(first).save_pretrained(out)
    (out / "chat_template.jinja").write_text("mine")
    opened(second).save_pretrained(out)
    assert (out / "tokenizer.json").read_bytes() == (second / "tokenizer.json").read_bytes()
    assert not (out / "added_tokens.json").exists()
    assert (out / "chat_template.jinja").read_text() == "mine"


@pytest.mark.parametrize("name", ["config.json", "adapter_config.json", "model.safetensors"])
def test_a_folder_that_holds_something_else_under_a_models_name_is_refused(name, tmp_path):
    (tmp_path / name).write_text(json.dumps({"learning_rate": 0.1}))
    before = contents(tmp_path)
    with pytest.raises(GaudiModelsError, match=str(tmp_path)):
        ours().save_pretrained(tmp_path)
    assert contents(tmp_path) == before


def test_a_model_is_saved_over_itself_with_its_permissions_but_never_with_an_adapter_merged_in(make_tiny, tmp_path):
    source = make_tiny("llama")
    (source / "config.json").chmod(0o640)
    model = opened(source)
    with torch.no_grad():
        model.lm_head.weight *= 0.5
    model.save_pretrained(source)
    assert_close(opened(source)(TOKENS).logits, model(TOKENS).logits)
    assert stat.S_IMODE((source / "config.json").stat().st_mode) == 0o640
    adapted("llama", lora(), tmp_path / "adapter")
    with pytest.raises(GaudiModelsError, match="would replace the base model"):
        opened(source, peft_model=tmp_path / "adapter").save_pretrained(source)
