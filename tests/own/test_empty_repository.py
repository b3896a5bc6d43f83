"""pytest in a repository that holds a models file and no test."""

import json
import shlex
import shutil
import site
import sys
import venv

import pytest

from gaudi_models.report.run_file import read_run
from gaudi_models.suite.results import Status
from gaudi_models.suite.samples.specs import TINY
from tests.helpers import ROOT, run_program
from tests.suite.projects import CASES, Project, green_files

LOADER = ("pytest", "-p", "pytest_gaudi_models", "-p", "no:cacheprovider", "-q")
MODELS = """version: 1
defaults:
  flags: --bf16 --use_kv_cache --trim_logits --use_flash_attention
  ranks: 1
models:
  - checkpoint: models/llama
    prompts: prompts.jsonl
  - checkpoint: models/llama
    engine: transformers
  - checkpoint: models/gemma
"""


def fill(folder):
    for family in ("llama", "gemma"):
        shutil.copytree(TINY[family].files().folder, folder / "models" / family)
    rows = [{"prompt": "Once upon a time"}, {"messages": [{"role": "user", "content": "Name a river."}]}]
    (folder / "prompts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (folder / "gaudi-models.yaml").write_text(MODELS)
    return folder


def test_another_projects_own_options_load_nothing(tmp_path):
    (tmp_path / "conftest.py").write_text("def pytest_addoption(parser):\n    parser.addoption('--models')\n")
    (tmp_path / "test_other.py").write_text("import sys\ndef test(): assert 'gaudi_models' not in sys.modules")
    done = run_program(*LOADER, "--models=a", cwd=tmp_path, PYTHONPATH=str(ROOT), PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_misspelt_key_stops_pytest_and_leaves_no_green_report(tmp_path):
    (tmp_path / "gaudi-models.yaml").write_text("version: 1\nmodels:\n  - checkpiont: a\n")
    variables = {"PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "GAUDI_MODELS_REPORTS": None}
    done = run_program(*LOADER, "--device", "cpu", cwd=tmp_path, **variables)
    assert (done.returncode, green_files(tmp_path / "reports")) == (2, [])
    assert "line 3: there is no key 'checkpiont'" in done.stdout + done.stderr


@pytest.mark.nightly
def test_resume_sees_the_prompts_and_the_file_and_a_lost_model_is_trouble(tmp_path):
    project = Project(fill(tmp_path), CASES)
    project.run("-k", "custom_llama-", script={"2 call": "SIGTERM"})
    kept = shutil.copytree(project.reports, tmp_path / ".kept")
    for name, said in (
        ("", "with its 2 results"),
        ("prompts.jsonl", "changed: prompts"),
        ("gaudi-models.yaml", "models file"),
    ):
        shutil.copytree(kept, project.reports, dirs_exist_ok=True)
        if name:
            (tmp_path / name).write_text(
                (tmp_path / name).read_text() + ('\n"More"' if "json" in name else "  - checkpoint: ./lost\n")
            )
        assert said in project.run("-k", "custom_llama-", "--resume")[1]
    status, output = project.run()
    assert (status, "1 failed, 15 passed" in output, "lost is not a folder" in output) == (2, True, True), output


@pytest.mark.nightly
def test_from_a_wheel_three_models_run_and_a_failures_command_works(tmp_path):
    """The environment borrows our libraries, and takes this package from the wheel alone."""
    source, repository = tmp_path / "source", fill(tmp_path / "team")
    shutil.copytree(ROOT / "gaudi_models", source / "gaudi_models", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "pytest_gaudi_models.py"):
        shutil.copy(ROOT / name, source)
    venv.create(tmp_path / "env", symlinks=True)
    python, [packages] = tmp_path / "env/bin/python", (tmp_path / "env").glob("lib/*/site-packages")
    pip = sys.executable, "-m", "pip"
    for words in (("wheel", source), ("--python", python, "install", "--no-index", "--find-links=.", "gaudi-models")):
        done = run_program(*pip, *words, "--no-deps", cwd=tmp_path, PYTHONPATH=None)
        assert done.returncode == 0, done.stdout + done.stderr
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    (packages / "faults.py").write_text((ROOT / "tests/faults.py").read_text())

    def run(*words):
        done = run_program(python, "-m", *words, cwd=repository, PYTHONPATH=None, GAUDI_MODELS_REPORTS=None)
        return done.returncode, done.stdout + done.stderr

    status, output = run("pytest", "--device", "cpu")
    results = read_run(repository / "reports").results
    assert (status, len(green_files(repository / "reports"))) == (0, 4), output
    assert {(each.checkpoint, each.engine) for each in results if each.status is Status.PASS} == {
        ("llama-custom_llama", "gaudi-models"),
        ("llama-custom_llama_transformers", "transformers"),
        ("gemma-custom_gemma", "gaudi-models"),
    }
    [own] = [each for each in results if each.id.endswith("-prompts")]
    assert (own.status, own.evidence.judged.rows) == (Status.PASS, 2)

    assert run("pytest", "--device=cpu", "--case", own.id, "--plant=faults:scale_six_percent_off", "--locate=0")[0] == 1
    [failed] = read_run(repository / "reports").results
    (repository / "gaudi-models.yaml").unlink()
    status, output = run(*shlex.split(failed.rerun))
    assert (status, read_run(repository / "reports").results[0].summary) == (1, failed.summary), output
