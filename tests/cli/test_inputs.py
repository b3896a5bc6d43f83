"""Files as people save them, broken ones, and inputs past the limits."""

import json
import os
import shutil

import pytest

from gaudi_models.base import limits
from gaudi_models.suite.samples.specs import TINY, TINY_GPTQ
from tests.helpers import edit_json

MESSAGES = [{"role": "user", "content": "Привет, 世界 🙂\nनमस्ते"}]
SAVINGS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "blank_lines": lambda text: ("\n" + text.replace("\n", "\n\n").rstrip()).encode(),
}


@pytest.fixture
def generate(command, tmp_path):
    def run(model, *words):
        usual = ["--device", "cpu", "--warmup", 0, "--n_iterations", 1, "--max_new_tokens", 4]
        status, printed = command("generate", "--model", model, *usual, "--output_dir", tmp_path / "out put", *words)
        return printed if status else json.loads((tmp_path / "out put/results.json").read_text())["token_ids"]

    return run


def save_again(paths, saving):
    for path in paths:
        path.write_bytes(SAVINGS[saving](json.dumps(json.loads(path.read_text()), indent=1, ensure_ascii=False) + "\n"))


@pytest.mark.parametrize("saving", SAVINGS)
def test_a_conversation_and_a_recording_in_any_encoding(generate, command, saving, tmp_path):
    spec = TINY_GPTQ["qwen2_moe"] if saving == "blank_lines" else TINY["llama"]
    clean, saved = (shutil.copytree(spec.checkpoint().folder, tmp_path / name) for name in ("clean", "my model é"))
    for folder, conversation in ((clean, MESSAGES), (saved, {"messages": MESSAGES})):
        (folder / "chat.json").write_text(json.dumps(conversation))
        (folder / "generation_config.json").write_text('{"repetition_penalty": 1.5}')
    save_again(saved.glob("*.json" if saving == "blank_lines" else "chat.json"), saving)
    one, other = (generate(folder, "--chat_template", folder / "chat.json") for folder in (clean, saved))
    assert isinstance(one, list)
    assert one == other
    generate(saved, "--record", recording := tmp_path / "a run.jsonl")
    recording.write_bytes(SAVINGS[saving](recording.read_text()))
    assert command("check", "--model", saved, "--recorded", recording)[0] == 0


@pytest.mark.parametrize(("saving", "reason"), [("bom", "starts with a byte-order mark"), ("windows", "is in UTF-16")])
@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "tokenizer_config.json"])
def test_a_models_file_that_transformers_cannot_open_is_named(generate, command, name, saving, reason, tmp_path):
    folder = shutil.copytree(TINY["llama"].checkpoint().folder, tmp_path / "model")
    generate(folder, "--record", recording := tmp_path / "run.jsonl")
    save_again([folder / name], saving)
    assert_one_line(generate(folder), f"{folder / name} {reason}")
    status, printed = command("check", "--model", folder, "--recorded", recording)
    assert (status, f"{folder / name} {reason}" in printed) == (2, True)


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        (["--prompt", ""], "--prompt is empty"),
        (["--prompt", "caf\udce9"], "not Unicode"),
        (["--max_new_tokens", limits.TOKENS + 1], "--max_new_tokens: is over the limit of 2,097,152"),
        (["--max_input_tokens", 10**12], "over the limit of 2,097,152 tokens"),
        (["--batch_size", 10**9], "--batch_size: is over the limit of 65,536"),
        (["--do_sample", "--num_return_sequences", 10**9], "the limit is 65,536"),
        (["--bucket_size", 10**12], "at most 2,097,152"),
        (["--world_size", 10**6], "--world_size: is over the limit"),
        (["--use_kv_cache", "--batch_size", 10**4, "--max_new_tokens", 2 * 10**6], "a KV cache of 10,000 rows"),
        (["--bf16", "--dtype", "float32"], "--bf16 contradicts --dtype"),
        (["--batch_size", "two"], "--batch_size"),
        (["--model", "no-such-owner/no-such-model"], "is it misspelt, gated"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_flag_gets_one_line(generate, words, reason, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert_one_line(generate(TINY["llama"].checkpoint().folder, *words), reason)


def assert_one_line(printed, reason):
    lines = [line.rpartition("\r")[2] for line in printed.split("\n")]  # as a terminal shows them
    [line] = [line for line in lines if line.strip() and "WARNING: " not in line]
    assert line.startswith("error: ")
    assert reason in line


def grow(path, size):
    path.write_text("[")
    os.truncate(path, size)


@pytest.mark.parametrize(
    ("name", "damage", "reason"),
    [
        ("model.safetensors", lambda path: os.truncate(path, 5000), "model.safetensors is truncated"),
        ("model.safetensors", lambda path: path.write_text("version https://git-lfs\n"), "Git LFS pointer"),
        ("tokenizer.json", lambda path: path.write_text("version https://git-lfs\n"), "tokenizer.json is a Git LFS"),
        ("tokenizer_config.json", lambda path: path.write_text("{\n<<<<<<< HEAD"), "line 2: an unresolved merge"),
        ("config.json", lambda path: path.write_text("[" * 65 + "]" * 65), "the limit is 64 levels"),
        ("config.json", lambda path: path.write_text("[" * 10**6), "the limit is 64 levels"),
        ("config.json", lambda path: grow(path, 2**40), "larger than the limit of 512 MiB"),
        ("config.json", lambda path: edit_json(path, num_hidden_layers=10**12), "is over the limit of 2,048"),
        (
            "chat.json",
            lambda path: path.write_text(json.dumps([{"role": "user", "content": "a" * 2**24}])),
            "characters",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_file_gets_one_line(generate, make_tiny, name, damage, reason):
    folder = make_tiny("gemma")
    (folder / "chat.json").write_text(json.dumps(MESSAGES))
    damage(folder / name)
    assert_one_line(generate(folder, "--chat_template", folder / "chat.json"), reason)


def test_running_out_of_memory_gets_one_line(generate, monkeypatch):
    import torch

    monkeypatch.setattr(
        "gaudi_models.runtime.layers.mlp.GatedMLP.forward", lambda *_: torch.empty(2**60, dtype=torch.uint8)
    )
    assert_one_line(generate(TINY["llama"].checkpoint().folder), "out of memory")


def test_passing_the_models_positions_warns_once(command, make_tiny):
    folder = make_tiny("mistral", max_position_embeddings=16)
    status, printed = command("generate", "--model", folder, "--device", "cpu", "--max_new_tokens", 4)
    assert (status, printed.count("pass max_position_embeddings = 16")) == (0, 1)


@pytest.mark.parametrize(
    ("words", "extra"),
    [
        (["eval", "--model", "M", "-o", "out.json"], "eval"),
        (["signoff", "--model", "M"], "eval"),
        (["generate", "--model", "M", "--dataset_name", "D"], "eval"),
        (["segment", "--image", "I", "--prompt", "a cat"], "segment"),
    ],
)
def test_a_missing_extra_is_named(command, monkeypatch, words, extra):
    monkeypatch.setattr("gaudi_models.errors.find_spec", lambda name: None)
    status, printed = command(*words)
    assert status == 2
    assert_one_line(printed, f"pip install 'gaudi-models[{extra}]'")
