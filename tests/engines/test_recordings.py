"""`generate --record` and `check --recorded`."""

import json
import os
from pathlib import Path

import pytest

from gaudi_models.cli.main import main
from gaudi_models.engines.recording import read_recording
from gaudi_models.suite.samples.specs import SMALL_MODEL, TINY

SAMPLES_VARIABLE = "GAUDI_MODELS_RECORDED"


def folder(family="llama"):
    return str(TINY[family].checkpoint().folder)


def record(path, *flags, family="llama"):
    usual = ["--device", "cpu", "--use_kv_cache", "--warmup", "0", "--n_iterations", "1", "--max_new_tokens", "24"]
    assert (
        main(["generate", "--model", folder(family), *usual, "--batch_size", "3", "--record", str(path), *flags]) == 0
    )
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture(scope="module")
def healthy(tmp_path_factory):
    return record(tmp_path_factory.mktemp("recorded") / "run.jsonl", "--bf16", "--use_flash_attention")


@pytest.fixture
def check(tmp_path, capsys):
    def run(rows, *flags, model=None):
        path = rows if isinstance(rows, Path) else tmp_path / "edited.jsonl"
        if path is not rows:
            path.write_text("\n".join(row if isinstance(row, str) else json.dumps(row) for row in rows))
        capsys.readouterr()
        status = main(["check", "--model", model or folder(), "--recorded", str(path), *flags])
        return status, "".join(capsys.readouterr())

    return run


@pytest.mark.usefixtures("real_weights")
@pytest.mark.nightly
@pytest.mark.parametrize(("name", "status"), [("sample-healthy", 0), ("sample-padding-attended", 1)])
def test_recordings_made_elsewhere(check, name, status):
    samples = os.environ.get(SAMPLES_VARIABLE) or pytest.skip(f"{SAMPLES_VARIABLE} is not set")
    found, output = check(Path(samples, f"{name}.jsonl"), model=SMALL_MODEL)
    assert found == status, output
    assert ("line 2, first bad step 1: KL" in output) == bool(status)


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("llama", []),
        ("qwen2_moe", ["--bf16", "--use_flash_attention"]),
        ("gemma", ["--bf16", "--do_sample", "--num_return_sequences", "2"]),
        ("mistral", ["--do_sample", "--top_k", "5", "--temperature", "0.8", "--no-ignore_eos"]),
        ("llama", ["--bf16", "--do_sample", "--top_k", "20", "--temperature", "5", "--num_return_sequences", "4"]),
        ("qwen3", ["--bf16", "--attn_softmax_bf16"]),
        ("llama", ["--bf16", "--max_new_tokens", "1", "--batch_size", "1"]),
    ],
)
def test_what_generate_records_passes(check, tmp_path, family, flags):
    record(path := tmp_path / "new folder" / "run.jsonl", *flags, family=family)
    status, output = check(path, model=folder(family))
    assert status == 0, output


def test_a_recording_holds_the_printed_run(tmp_path):
    rows = record(tmp_path / "run.jsonl", "--do_sample", "--prompt", *"abcd", "--output_dir", str(tmp_path))
    assert [row["token_ids"] for row in rows] == json.loads((tmp_path / "results.json").read_text())["token_ids"]
    assert [row["version"] for row in rows] == [1] * 4


def with_top(row, count):
    return row | {"top_logprobs": [dict(list(step.items())[:count]) for step in row["top_logprobs"]]}


def first_steps(row, count):
    return row | {key: row[key][:count] for key in ("token_ids", "top_logprobs")}


@pytest.mark.parametrize("count", [1, 5])
def test_fewer_logprobs_still_tell_right_from_wrong(check, healthy, count):
    rows = [with_top(row, count) for row in healthy]
    assert check(rows)[0] == 0
    assert check([rows[0] | {"prompt_token_ids": rows[1]["prompt_token_ids"]}])[0] == 1


def second_best_last(row):
    return row | {"token_ids": [*row["token_ids"][:-1], int(list(row["top_logprobs"][-1])[3])]}


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (lambda row: first_steps(row, 9) | {"finish_reason": "stop"}, "step 9: claims to have stopped"),
        (lambda row: first_steps(row, 9), "run out of length after 9 of 24"),
        (lambda row: row | {"max_new_tokens": 20}, "has 24 tokens, and max_new_tokens is 20"),
        (lambda row: row | {"stop_token_ids": row["token_ids"][:1]}, "step 2: went on after the stop token"),
        (lambda row: row | {"dtype": "float32"}, "log-probability error"),
        (second_best_last, "step 24: greedy chose"),
        (lambda row: row | {"top_logprobs": [{"5": float("nan")}, *row["top_logprobs"][1:]]}, "step 1: KL inf"),
    ],
    ids=["no_eos", "too_short", "too_long", "missed_eos", "bf16_as_fp32", "not_greedy", "nan"],
)
def test_a_wrong_row_fails(check, healthy, edit, reason):
    status, output = check([healthy[0], edit(healthy[1])])
    assert status == 1, output
    assert "REGRESSION: line 2, " in output
    assert reason in output


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda row: json.dumps(row)[:-40], "not valid JSON"),
        (lambda row: [row], "expected one JSON object"),
        (lambda row: {key: value for key, value in row.items() if key != "dtype"}, "dtype: Field required"),
        (lambda row: row | {"version": 2}, "format version 2"),
        (lambda row: row | {"token_ids": row["token_ids"][1:]}, "23 token_ids, and 24 steps"),
        (lambda row: row | {"prompt_token_ids": []}, "prompt_token_ids"),
        (lambda row: row | {"prompt_token_ids": [True]}, "prompt_token_ids.0"),
        (lambda row: row | {"prompt_token_ids": [259]}, "token 259 is outside"),
        (lambda row: row | {"top_logprobs": [{"the": -1.0}] * 24}, "top_logprobs.0.the"),
        (lambda row: row | {"finish_reason": "eos"}, "finish_reason"),
        (lambda row: row | {"sampling": {"temperature": 0}}, "temperature must be positive"),
    ],
)
def test_a_malformed_row_names_its_line(check, healthy, edit, cause):
    status, output = check([healthy[0], "", edit(healthy[1])])
    assert status == 2
    assert "edited.jsonl, line 3: " in output
    assert cause in output
    assert len(output.splitlines()) == 1


def test_nothing_to_judge_and_needless_flags_are_errors(check, healthy):
    assert check([""])[0] == 2
    status, output = check(healthy, "--engine", "transformers")
    assert (status, "--engine has nothing to act on" in output) == (2, True)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_reads_the_same(healthy, tmp_path, encoding):
    lines = [json.dumps(row) for row in healthy]
    (tmp_path / "clean").write_text("\n".join(lines) + "\n")
    (tmp_path / "saved").write_bytes("\r\n".join(lines).encode(encoding))
    assert read_recording(tmp_path / "saved", 259) == read_recording(tmp_path / "clean", 259)
