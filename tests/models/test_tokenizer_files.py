"""Tokenizers that come without a tokenizer.json."""

import fnmatch
import json

import huggingface_hub
import pytest

from gaudi_models.errors import CheckpointError
from gaudi_models.inputs.checkpoint import Checkpoint
from gaudi_models.inputs.text import load_tokenizer

OWN_TOKENIZER = """
from transformers import ByT5Tokenizer

class Own(ByT5Tokenizer):
    pass
"""


@pytest.mark.parametrize("name", ["tiktoken.model", "qwen.tiktoken", "tokenizer.model", "tekken.json"])
def test_a_vocabulary_is_downloaded_and_found(name, make_tiny, monkeypatch):
    folder = make_tiny("mistral")
    (folder / "tokenizer.json").unlink()

    def download(_, allow_patterns, **more):
        if any(fnmatch.fnmatch(name, pattern) for pattern in allow_patterns):
            (folder / name).write_text("{}")
        return folder

    (folder / "own.py").write_text(OWN_TOKENIZER)
    settings = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    tokenizer = load_tokenizer(Checkpoint.find("some/model", code=True))
    assert tokenizer.encode("a", add_special_tokens=False) == [ord("a") + 3]


@pytest.mark.parametrize(
    ("family", "name"), [("qwen2", "qwen.tiktoken"), ("llama", "vocab.json"), ("gemma", "vocab.json"), ("gemma", None)]
)
def test_a_vocabulary_that_transformers_passes_over_gives_no_empty_tokenizer(family, name, make_tiny):
    folder = make_tiny(family)
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": f"{family.title()}Tokenizer"}))
    if name:
        (folder / name).write_text('{"a": 0}')
    with pytest.raises(CheckpointError, match=f"does not read {name}" if name else "has no tokenizer"):
        load_tokenizer(Checkpoint(folder))
