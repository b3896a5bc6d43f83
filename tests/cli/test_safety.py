"""No pickle, no foreign code, no secret in any output, no listening beyond loopback, no raw control character."""

import json
import os
import re
import shlex
import shutil
from unittest.mock import patch

import psutil
import pytest

from gaudi_models.cli import ranks
from gaudi_models.runtime.layers.mlp import GatedMLP
from gaudi_models.suite.samples.specs import TINY
from tests.cli.test_launchers import free_port
from tests.helpers import ROOT, edit_json, run_program

QUICK = ["--device", "cpu", "--warmup", 0, "--n_iterations", 1, "--max_new_tokens", 2]
SECRETS = {"HF_TOKEN": "hf_made_up_for_this_test", "OPENAI_API_KEY": "sk-made-up-for-this-test"}


def test_nothing_in_the_package_unpickles():
    calls = re.compile(r"torch\.load\(|import pickle|allow_pickle|joblib")
    assert [path for path in (ROOT / "gaudi_models").rglob("*.py") if calls.search(path.read_text())] == []


@pytest.mark.parametrize("words", [["generate", *QUICK], ["check", "--device", "cpu"]], ids=["generate", "check"])
def test_pickled_weights_are_refused(command, make_tiny, words):
    folder = make_tiny("gemma")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    status, printed = command(*words, "--model", folder)
    assert (status, "pickles, which are never loaded" in printed) == (2, True)


def test_a_checkpoints_code_runs_only_when_it_is_trusted(command, make_tiny, tmp_path):
    folder, sign = make_tiny("gemma"), tmp_path / "ran"
    code = f"open({str(sign)!r}, 'w').close()\nfrom transformers import PreTrainedTokenizerFast\n"
    (folder / "own.py").write_text(code + "class Own(PreTrainedTokenizerFast):\n    pass\n")
    edit_json(folder / "config.json", auto_map=dict.fromkeys(("AutoConfig", "AutoModelForCausalLM"), "own.Own"))
    edit_json(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": [None, "own.Own"]})
    assert command("generate", "--model", folder, *QUICK, "--record", tmp_path / "run.jsonl")[0] == 0
    assert command("check", "--model", folder, "--recorded", tmp_path / "run.jsonl")[0] == 0
    assert not sign.exists()
    done = run_program(
        "gaudi-models", "generate", "--model", folder, *QUICK, "--trust_remote_code", HF_HOME=str(tmp_path)
    )
    assert (done.returncode, sign.exists()) == (0, True)


def blurting():
    def forward(*_):
        print(f"\x1b[2J{os.environ['HF_TOKEN']}")
        raise ValueError(f"\x1b[2J bad header 'Bearer {os.environ['OPENAI_API_KEY']}'")

    return patch.object(GatedMLP, "forward", forward)


@pytest.mark.nightly
def test_what_a_rank_blurts_out_reaches_no_terminal_or_report_and_its_command_is_quoted(tmp_path):
    model = shutil.copytree(TINY["gemma"].checkpoint().folder, tmp_path / "it's $(mine); ok")
    words = [f"--model={model}", "--case", "gemma-custom_it_s_mine_ok-flash-reuse-bucket_internal-tp1-bf16"]
    words += ["--device", "cpu", "--plant", f"{__name__}:blurting", f"--report-dir={tmp_path / 'reports'}"]
    done = run_program("pytest", "tests/test_matrix.py", f"--junitxml={tmp_path}/reports/own.xml", *words, **SECRETS)
    assert (done.returncode, "Bearer [secret]" in done.stdout) == (1, True)
    for text in (
        done.stdout,
        done.stderr,
        *(p.read_text() for p in (tmp_path / "reports").rglob("*.*") if p.is_file()),
    ):
        assert [each for each in (*SECRETS.values(), "\x1b[2J") if each in text] == []
    [result] = json.loads((tmp_path / "reports/run.json").read_text())["results"]
    assert f"--model={model}" in shlex.split(result["rerun"])
    assert str(model) in shlex.split(result["triage"])


def test_a_token_is_in_no_childs_command_line_and_no_error(command, monkeypatch):
    token, folder, seen = SECRETS["HF_TOKEN"], TINY["gemma"].checkpoint().folder, []

    def start(arguments, size, environment, *_):
        seen.append((" ".join(arguments), environment["HF_TOKEN"]))
        raise ValueError(f"refused {token}")

    monkeypatch.setattr(ranks, "LocalRanks", start)
    for words in (["--token", token], [f"--token={token}"], ["--token", token, "--no_such_flag", token]):
        assert token not in command("generate", "--model", folder, "--device", "cpu", "--world-size", 2, *words)[1]
    assert [(token in line, variable) for line, variable in seen] == [(False, token)] * 2


def test_a_models_control_characters_are_spelt_out(command):
    status, printed = command(
        "generate", "--model", TINY["llama"].checkpoint().folder, *QUICK, "--prompt", "\x1b[2J\x9b"
    )
    assert (status, r"\x1b[2J\x9b" in printed, "\x1b[2J" in printed) == (0, True, False)


def listening_addresses(deepspeed: bool) -> list[str]:
    from gaudi_models.base.options import RunOptions
    from gaudi_models.runtime.backends import create_backend
    from gaudi_models.runtime.parallel.group import join_ranks

    join_ranks(create_backend(RunOptions()), deepspeed).comm.barrier()
    return [each.laddr.ip for each in psutil.Process().net_connections() if each.status == psutil.CONN_LISTEN]


def test_our_ranks_listen_on_loopback_alone(suite):
    assert set().union(*suite.workers.pool(2).call(listening_addresses, False, seconds=120)) == {"127.0.0.1"}


@pytest.mark.nightly
def test_so_do_those_of_deepspeeds_launcher(tmp_path):
    script = f"from {__name__} import listening_addresses\nprint('listens on', set(listening_addresses(True)))"
    (tmp_path / "rank.py").write_text(script)
    launch = f"deepspeed --num_nodes 1 --num_gpus 2 --master_addr 127.0.0.1 --master_port {free_port()}".split()
    done = run_program(*launch, tmp_path / "rank.py", PYTHONPATH=str(ROOT))
    assert re.findall(r"{.*?}", "".join(re.findall("listens on.*", done.stdout))) == ["{'127.0.0.1'}"] * 2
