"""The models file: what it says, how its errors read, and what `check` makes of it."""

import argparse
import shlex
import shutil
from pathlib import Path

import pytest

from gaudi_models.cli.main import build_parser
from gaudi_models.errors import GaudiModelsError
from gaudi_models.report.run_file import read_run
from gaudi_models.suite.cases.case import parse_case
from gaudi_models.suite.cases.chosen import specs_from
from gaudi_models.suite.cases.models_file import read_models
from gaudi_models.suite.cases.platform import Platform
from gaudi_models.suite.cases.workloads import TRAFFIC
from gaudi_models.suite.reference.lookup import References
from gaudi_models.suite.results import Status
from gaudi_models.suite.samples.specs import TINY
from gaudi_models.suite.session import Suite
from tests.cli.test_check_status import RIGHT, WRONG
from tests.helpers import ROOT, edit_json

SERVER = "engine: openai\n    flags: --base-url http://127.0.0.1:9/v1"


@pytest.fixture
def write(tmp_path, monkeypatch):
    """The file lies beside its checkpoint and prompts, and away from the working folder."""
    shutil.copytree(TINY["llama"].files().folder, tmp_path / "team/llama")
    (tmp_path / "team/my prompts.txt").write_text("Once upon a time\n")
    monkeypatch.chdir(tmp_path)

    def write(entries, top="version: 1\nmodels:\n"):
        (path := tmp_path / "team/models.yaml").write_text(top + entries)
        return path

    return write


def read(path):
    return read_models(Path(path), argparse.Namespace(trust_remote_code=False), Platform())


def test_every_key_reaches_the_cases(write):
    entries = """
  - &first
    name: Chat-1.10
    checkpoint: llama
    ranks: [2, 4]
    prompts: my prompts.txt
    tasks: piqa, arc_easy
    flags: >
      --bf16 --use-kv-cache --bucket_size=128
      --max_new_tokens 7
  - <<: *first
    name: second
    gates: [outputs, lm-eval, throughput]
    flags: {bf16: false, use_kv_cache: true, plain_ops: [rope, rms_norm]}
  - checkpoint: some/hub-name
    engine: transformers
    trust_remote_code: no
"""
    first, second, third = read(write(entries, "version: 1\ndefaults:\n  trust_remote_code: true\nmodels:"))
    assert [each.asked.label for each in (first, second, third)] == ["chat_1_10", "second", "hub_name_transformers"]
    assert [each.asked.trusts_code for each in (first, second, third)] == [True, True, False]
    assert (third.asked.source, third.platform.engine.name) == ("some/hub-name", "transformers")
    assert (first.spec.tasks, list(first.cases)) == (("piqa", "arc_easy"), ["outputs", "lm-eval"])
    scenarios = [first.platform.scenario(case) for cases in first.cases.values() for case in cases]
    assert {(each.options.dtype, each.options.bucket_size) for each in scenarios} == {("bfloat16", 128)}
    assert [(each.world_size, each.workload.prompts.max_new_tokens) for each in scenarios if each.workload.prompts] == [
        (2, 7),
        (4, 7),
    ]
    options = second.platform.options(second.cases["throughput"][0])
    assert (options.dtype, options.plain_ops, second.ranks) == ("float32", ("rope", "rms_norm"), (2, 4))


@pytest.mark.parametrize(
    ("rest", "line", "cause"),
    [
        ("promts: a.txt", 4, "there is no key 'promts'; is it prompts"),
        ("checkpoint: other", 4, "checkpoint is given twice, here and on line 3"),
        ("base_url: x", 4, "base_url is a flag"),
        ("engine: vlm", 4, "no engine named 'vlm'"),
        ("engine: openai", 4, "needs a --base-url"),
        ("engine:", 4, "engine has no value"),
        ("ranks:\n      - 1\n      - 3", 6, "'3' is not one of 1, 2, 4, 8"),
        ("gates: [outputs, lm_eval]", 4, "is it lm-eval"),
        ("gates: []", 4, "empty list"),
        ("tasks: [piqa, piqa]", 4, "piqa is given twice"),
        ("gates: outputs\n    tasks: piqa", 5, "the tasks would not be judged"),
        ("prompts: absent.txt", 4, "absent.txt: No such file"),
        ("trust_remote_code: maybe", 4, "true or false"),
        ("flags: |\n      --bf16\n      --use_kv_cash", 6, "is it --use_kv_cache"),
        ("flags:\n      - --bf16\n      - --bucket_size many", 6, "invalid int value"),
        ("flags: --bf16 --bf16", 4, "--bf16 is given twice"),
        ("flags: --reuse_cache", 4, "--reuse_cache needs --use_kv_cache"),
        ("flags: --world_size 2", 4, "use the key ranks"),
        ("flags: bf16", 4, "unrecognized"),
        (f"{SERVER} --bf16", 5, "a server runs as it is configured"),
        (f"{SERVER}\n    ranks: 8", 6, "cannot set a server's ranks"),
        ("name: a b\n  - name: A-b\n    checkpoint: other", 5, "the name a_b is also that of .*line 3"),
        ("name: \u00e9\n  - name: e\u0301\n    checkpoint: other", 5, "the name \u00e9 is also that of .*line 3"),
        ("name: a\n  - name: b", 5, "has no checkpoint"),
        ("name: a\n\tranks: 2", 5, "not valid YAML"),
    ],
)
def test_an_error_names_its_line(write, rest, line, cause):
    with pytest.raises(GaudiModelsError, match=f"models.yaml, line {line}: .*{cause}"):
        read(write(f"  - checkpoint: llama\n    {rest}\n"))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("# nothing", "is empty"),
        ("models: [{checkpoint: a}]", "the key version is missing"),
        ("version: 2\nfleets: []", "line 1: format version 2"),
        ("version: 1\nmodel: []", "line 2: there is no key 'model'; is it models"),
        ("version: 1\nmodels: []", "line 2: models is an empty list"),
        ("version: 1\nmodels:\n  - &a {<<: *a}", "line 3"),
    ],
)
def test_a_file_that_lists_nothing(write, text, cause):
    with pytest.raises(GaudiModelsError, match=cause):
        read(write("", text))


def test_the_example_is_a_models_file():
    assert len(read(ROOT / "examples/own_models/gaudi-models.yaml")) == 3


@pytest.fixture
def check(command, monkeypatch):
    """Only the server's cases fail."""
    monkeypatch.setattr(References, "requests", lambda *_: None)
    monkeypatch.setattr(Suite, "check_outputs", lambda suite, case: WRONG if suite.workers.engine.server else RIGHT)
    return lambda path: command("check", "--models", path, "--device", "cpu", "--report_dir", "reports")


def test_a_model_that_cannot_be_judged_stops_no_other(write, check, tmp_path):
    edit_json(shutil.copytree(tmp_path / "team/llama", tmp_path / "team/helium") / "config.json", model_type="helium")
    status, output = check(write("  - checkpoint: ./absent\n  - checkpoint: helium\n  - checkpoint: llama\n"))
    run = read_run(tmp_path / "reports")
    assert (status, run.unreached, [each.status for each in run.results]) == (
        2,
        0,
        [Status.ERROR] * 2 + [Status.PASS] * 10,
    )
    assert "line 3): " + str(tmp_path / "team/absent is not a folder") in output
    assert "--engine transformers" in run.results[1].summary
    assert "Not judged: 2 cases" in output


def test_two_engines_on_one_checkpoint_keep_their_own_failures_and_commands(write, check, command, tmp_path):
    rest = "prompts: my prompts.txt\n    trust_remote_code: true"
    path = write(f"  - checkpoint: llama\n  - checkpoint: llama\n    {SERVER} --use_chat_template\n    {rest}\n")
    assert check(path)[0] == 1
    failed = [each for each in read_run(tmp_path / "reports").results if each.status is Status.REGRESSION]
    served = "llama-custom_llama_openai-flash-no_reuse-bucket_none-tp1-bf16"
    assert [each.id.removeprefix(served) for each in failed] == [
        "",
        *sorted(f"-{name}" for name in (*TRAFFIC, "chat", "prompts")),
    ]
    triage = build_parser().parse_args(shlex.split(failed[-1].triage)[1:])
    assert parse_case(triage.case, specs_from(triage)) == read(path)[1].cases["outputs"][-1]
    assert "--trust-remote-code --label llama_openai --prompts='" in failed[-1].rerun
    assert command("baselines", "known", "add", "llama-*", "--reason", "ticket 7")[0] == 0
    status, output = check(path)
    assert (status, "10 pass, 11 known failure" in output) == (0, True), output
