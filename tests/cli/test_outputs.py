"""Writing a file loses nothing: no input, no other program's file, no permission and no other change."""

import json
import os
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from gaudi_models.base.files import locked, write_atomically
from gaudi_models.base.records import read_record
from gaudi_models.errors import GaudiModelsError


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o755])
def test_a_rewritten_file_keeps_its_permissions_and_its_link(tmp_path, mode):
    (file := tmp_path / "file").write_text("old")
    file.chmod(mode)
    (link := tmp_path / "link").symlink_to("file")
    write_atomically(link, "new")
    assert (link.is_symlink(), file.read_text(), mode_of(file)) == (True, "new", mode)
    assert sorted(os.listdir(tmp_path)) == ["file", "link"]


def test_a_new_file_obeys_the_umask(tmp_path):
    before = os.umask(0o027)
    try:
        write_atomically(tmp_path / "file", "new")
    finally:
        os.umask(before)
    assert mode_of(tmp_path / "file") == 0o640


def test_a_pipe_is_written_to_and_stays(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as stream:
        write_atomically(pipe, "new")
        assert (stream.read(), pipe.is_fifo()) == ("new", True)


def test_changes_take_turns_under_any_name_and_leave_no_lock(tmp_path):
    (file := tmp_path / "file").write_text("0")
    (link := tmp_path / "link").symlink_to(file)

    def count(path):
        with locked(path), locked(path):
            write_atomically(path, str(int(path.read_text()) + 1))

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(count, [file, link] * 40))
    assert (file.read_text(), sorted(os.listdir(tmp_path))) == ("80", ["file", "link"])


def test_an_old_record_goes_through_each_migration(tmp_path):
    def read(**values):
        (path := tmp_path / "file").write_text(json.dumps({"format": "f", **values}))
        steps = {1: lambda old: {"b": old["a"] + 1}, 2: lambda old: {"c": old["b"] * 10}}
        return read_record(path, dict, "f", 3, steps)["c"]

    assert [read(version=1, a=1), read(version=2, b=2), read(version=3, c=20)] == [20, 20, 20]
    for version, cause in ((1, "not a whole f file"), (4, "upgrade"), ([], "upgrade")):
        with pytest.raises(GaudiModelsError, match=cause):
            read(version=version)


@pytest.fixture
def model(make_tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("prompts.txt", "results.json", "quant.json", "baselines/outputs/one.json", "notes.txt"):
        write_atomically(tmp_path / name, "The sea\n")
    (tmp_path / "symbolic").symlink_to("prompts.txt")
    os.link("prompts.txt", "hard")
    monkeypatch.setenv("QUANT_CONFIG", "quant.json")
    return make_tiny("llama").rename("model")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("generate --prompt_file prompts.txt --record prompts.txt", "it is the input"),
        ("generate --prompt_file prompts.txt --record symbolic", "it is the input"),
        ("generate --prompt_file prompts.txt --record hard", "it is the input"),
        ("generate --prompt_file prompts.txt --record new/../prompts.txt", "it is the input"),
        ("generate --chat_template results.json --output_dir .", "it is the input"),
        ("generate --record quant.json", "it is the input"),
        ("generate --record model/config.json", "part of the input model"),
        ("generate --record out/results.json --output_dir out", "twice"),
        ("generate --record notes.txt", "did not write"),
        ("generate --output_dir .", "did not write"),
        ("trace -o model/tokenizer.json", "part of the input model"),
        ("trace -o notes.txt", "did not write"),
        ("eval --samples results.json -o results.json", "it is the input"),
        ("eval -o baselines/outputs/one.json", "part of the input baselines"),
        ("eval -o baselines/outputs/new.json", "part of the input baselines"),
    ],
)
def test_an_output_that_would_destroy_a_file_is_refused(command, model, tmp_path, words, cause):
    def files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    before = files()
    status, output = command(*words.split(), "--model", model)
    assert (status, cause in output) == (2, True), output
    assert files() == before


def test_a_mask_does_not_replace_its_prompt(command, model):
    write_atomically(model / "sea-overlay.png", "a picture")
    status, output = command("segment", "--image=sea.png", "--prompt_image=model/sea-overlay.png", "--output_dir=model")
    assert (status, "it is the input" in output) == (2, True)


def test_a_command_replaces_its_own_files(command, model, monkeypatch):
    monkeypatch.delenv("QUANT_CONFIG")
    flags = "--model model --device cpu --max_new_tokens 2 --warmup 0 --n_iterations 1 --debug"
    for _ in range(2):
        assert command("generate", *flags.split(), "--record=model/rows.jsonl", "--output_dir=model")[0] == 0
