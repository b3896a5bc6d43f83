"""--resume keeps a verdict only for the same inputs."""

import os
import shutil
from dataclasses import replace
from xml.etree import ElementTree

import pytest
from safetensors.torch import load_file, save_file

from gaudi_models.report import inputs
from gaudi_models.report.resuming import resumed
from gaudi_models.report.run_file import read_run, write_run
from gaudi_models.report.writing import new_run
from gaudi_models.suite.cases.platform import Platform
from gaudi_models.suite.results import Result, Run
from gaudi_models.suite.samples.specs import custom_spec
from tests.helpers import ROOT, edit_json, run_program
from tests.suite.projects import CASES, Project

LAST = Run("2026-01-02T01:00:00+00:00", 9, "cpu", "gaudi-models", {"torch": "2"}, [Result("a", "test", "PASS", "")])
LAST = replace(LAST, interrupted=True, inputs={"code": "same"})
NOW = replace(LAST, started="2026-01-02T09:00:00+00:00", results=[])


@pytest.fixture(scope="module")
def interrupted(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("interrupted"))
    assert project.run(script={"2 call": "SIGTERM"})[0] == 2
    return project


@pytest.fixture
def project(interrupted, tmp_path):
    return Project(shutil.copytree(interrupted.folder, tmp_path / "project"))


def test_a_commit_that_git_will_not_tell_is_never_resumed(tmp_path, monkeypatch):
    for words in (["init"], ["-c", "user.name=test", "-c", "user.email=test", "commit", "--allow-empty", "-m", "one"]):
        assert run_program("git", *words, cwd=tmp_path).returncode == 0
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    for is_refused in (False, True):
        monkeypatch.setenv("GIT_TEST_ASSUME_DIFFERENT_OWNER", str(int(is_refused)))
        commit = new_run(Platform(), tmp_path).commit
        write_run(tmp_path / "run.json", replace(LAST, commit=commit))
        run, [line] = resumed(tmp_path, replace(NOW, commit=commit), [])
        assert (not run.results, "safe.directory" in line) == (is_refused, is_refused)


def test_verdicts_outlast_a_second_kill_and_reach_every_file(project):
    assert project.run("--resume", script={"collection": "SIGKILL"})[0] < 0
    status, output = project.run("--resume", "-n1")
    assert (status, "2 passed" in output, len(read_run(project.reports).results)) == (0, True, 4), output
    assert len(ElementTree.parse(project.folder / "own.xml").findall("testsuite/testcase")) == 4


@pytest.mark.parametrize(
    ("file", "words", "variables", "reason"),
    [
        ("untracked/helper.py", [], {}, "code"),
        ("baselines/outputs/new.json", [], {}, "baselines"),
        (None, ["--emulated-release=1.21.0"], {}, "options"),
        (None, ["--plant=contextlib:nullcontext"], {}, "planted fault"),
        (None, [], {"PT_HPU_LAZY_MODE": "1"}, "variable PT_HPU_LAZY_MODE"),
    ],
)
def test_another_input_keeps_nothing_and_is_named(project, file, words, variables, reason):
    if file:
        (project.folder / file).parent.mkdir(parents=True)
        (project.folder / file).write_text("{}")
    output = project.run("--resume", *words, **variables)[1]
    assert "4 passed" in output
    assert f"not kept: these have changed: {reason}" in output


def test_an_edit_to_an_installed_package_with_no_git_keeps_nothing(tmp_path):
    package = shutil.copytree(ROOT / "gaudi_models", tmp_path / "site/gaudi_models")
    project, path = Project(tmp_path / "project"), str(package.parent)
    project.run(script={"2 call": "SIGTERM"}, PYTHONPATH=path)
    with (package / "limits.py").open("a") as source:
        source.write("# edited\n")
    assert "these have changed: code" in project.run("--resume", PYTHONPATH=path)[1]


def test_an_edit_to_an_engines_plug_in_changes_its_digest(tmp_path, monkeypatch):
    (tmp_path / "mine-1.dist-info").mkdir()
    (tmp_path / "mine-1.dist-info/METADATA").write_text("Name: mine\nVersion: 1\n")
    (tmp_path / "mine-1.dist-info/entry_points.txt").write_text("[gaudi_models.engines]\nmine = my_engine:Mine\n")
    (tmp_path / "my_engine.py").write_text("SCALE = 1")
    monkeypatch.syspath_prepend(tmp_path)
    before = inputs.engine_here("mine")
    assert inputs.engine_here("mine") == before
    (tmp_path / "my_engine.py").write_text("SCALE = 2")
    assert inputs.engine_here("mine") != before


@pytest.mark.nightly
def test_a_changed_weight_costs_its_checkpoints_verdicts(make_tiny, tmp_path):
    project, spec = Project(tmp_path / "project", CASES), custom_spec(str(make_tiny("llama")))
    project.run(f"--model={spec.source}", script={"2 call": "SIGTERM"})
    now = replace(read_run(project.reports), results=[])
    assert len(resumed(project.reports, now, [spec])[0].results) == 2
    tensors = load_file(file := spec.files().tensor_files["model.embed_tokens.weight"])
    weight = tensors["model.embed_tokens.weight"]
    weight[len(weight) // 2, 0] += 1
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, file)
    run, lines = resumed(project.reports, now, [spec])
    assert (run.results, f"not kept: the verdicts of {spec.name}" in lines[1]) == ([], True)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"started": "2026-01-01T09:00:00+00:00"}, "last 20 hours"),
        ({"resumed_from": "2026-01-01T09:00:00+00:00"}, "last 20 hours"),
        ({"started": "2027-01-01T09:00:00+00:00"}, "last 20 hours"),
        ({"software": {"torch": "1"}}, "torch: 1 → 2"),
        ({"engine": "transformers"}, "engine"),
        ({"interrupted": False}, "no unfinished run"),
    ],
)
def test_what_else_keeps_nothing(tmp_path, changes, reason):
    write_run(tmp_path / "run.json", LAST)
    assert resumed(tmp_path, NOW, [])[0] == replace(NOW, results=LAST.results, resumed_from=LAST.started)
    write_run(tmp_path / "run.json", replace(LAST, **changes))
    run, [line] = resumed(tmp_path, NOW, [])
    assert (run, reason in line) == (NOW, True), line


def test_a_servers_verdicts_are_never_kept(tmp_path):
    write_run(tmp_path / "run.json", replace(LAST, engine="openai"))
    run, [line] = resumed(tmp_path, replace(NOW, engine="openai"), [])
    assert (run.results, "a server cannot show" in line) == ([], True)


def test_a_run_of_version_1_opens_and_is_not_resumed(tmp_path):
    write_run(tmp_path / "run.json", LAST)
    edit_json(tmp_path / "run.json", drop=("unreached", "troubles", "inputs", "resumed_from"), version=1)
    assert read_run(tmp_path) == replace(LAST, inputs={})
    run, [line] = resumed(tmp_path, NOW, [])
    assert (run, "did not record its inputs" in line) == (NOW, True)
