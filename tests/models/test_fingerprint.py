import json
import os

import pytest
from safetensors.torch import load_file, save_file

from gaudi_models.inputs import fingerprint
from gaudi_models.runtime.models.checkpoint import DecoderCheckpoint
from gaudi_models.suite.samples.specs import TINY, TINY_GPTQ
from tests.edits import edit_middle_rows
from tests.helpers import edit_json

TEXT_CHANGES = {
    "template": lambda folder: edit_json(folder / "tokenizer_config.json", chat_template="{{ messages }}"),
    "template file": lambda folder: (folder / "chat_template.jinja").write_text("{{ messages }}"),
    "tokenizer": lambda folder: edit_json(folder / "tokenizer.json", post_processor=None),
    "tiktoken": lambda folder: (folder / "tiktoken.model").write_text("YQ== 0"),
    "stop tokens": lambda folder: (folder / "generation_config.json").write_text('{"eos_token_id": [2, 7]}'),
}


@pytest.mark.parametrize("change", TEXT_CHANGES)
def test_a_changed_text_file_makes_another_checkpoint_with_the_same_weights(make_tiny, change):
    folder = make_tiny("gemma")
    stored = DecoderCheckpoint(folder).fingerprint()
    TEXT_CHANGES[change](folder)
    assert not DecoderCheckpoint(folder).matches(stored)
    assert DecoderCheckpoint(folder).matches(stored, weights_only=True)


def test_rows_in_the_middle_of_a_tensor_count(make_tiny):
    folder = make_tiny("gemma")
    stored = DecoderCheckpoint(folder).fingerprint()
    edit_middle_rows(folder)
    assert not DecoderCheckpoint(folder).matches(stored, weights_only=True)


def test_shards_layout_and_other_files_do_not_count(make_tiny):
    folder = make_tiny("llama")
    stored = DecoderCheckpoint(folder).fingerprint()
    tensors = {name: each for path in folder.glob("*.safetensors") for name, each in load_file(path).items()}
    save_file(tensors, folder / "model.safetensors")
    (folder / "tokenizer.json").write_text(json.dumps(json.loads((folder / "tokenizer.json").read_text())), "utf-16")
    (folder / "trainer_state.json").write_text("{}")
    assert DecoderCheckpoint(folder).fingerprint() == stored


def test_a_fingerprint_that_the_first_release_stored_still_matches():
    assert TINY["llama"].checkpoint().matches("2eeeaa4ca8e7dded")
    assert not TINY["mistral"].checkpoint().matches("2eeeaa4ca8e7dded")
    assert not TINY["llama"].checkpoint().matches("")


def test_built_checkpoints_have_one_fingerprint_on_every_software_stack():
    assert TINY["llama"].checkpoint().fingerprint() == "2eeeaa4ca8e7dded-dc88a7f425975a39-d77d1b6448e5c527"
    assert TINY_GPTQ["qwen2"].checkpoint().fingerprint() == "253512cceccf51db-fcf727d8e1b6f8c4-6cede75b564a8fb0"


def test_a_file_is_read_once_and_again_after_an_edit_that_keeps_its_time(make_tiny, tmp_path, monkeypatch):
    folder, reads, read = make_tiny("gemma"), [], fingerprint._tensor_digests
    monkeypatch.setenv("GAUDI_MODELS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(fingerprint, "_CACHED_BYTES", 0)
    monkeypatch.setattr(fingerprint, "_SETTLED_SECONDS", 0)
    monkeypatch.setattr(fingerprint, "_tensor_digests", lambda path: reads.append(path) or read(path))
    stored = DecoderCheckpoint(folder).fingerprint()
    assert DecoderCheckpoint(folder).matches(stored)
    assert len(reads) == 1
    path = folder / "model.safetensors"
    before = path.stat()
    with path.open("r+b") as stream:
        stream.seek(before.st_size // 2)
        stream.write(b"1234")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert DecoderCheckpoint(folder).fingerprint().split("-")[1] != stored.split("-")[1]
