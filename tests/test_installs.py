"""Installing without the extras into a new environment, outside the checkout."""

import sys

import pytest

from gaudi_models.suite.samples.specs import TINY
from tests.helpers import ROOT, run_program


@pytest.mark.nightly
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_new_environment_checks_and_generates(source, tmp_path):
    def run(*words, status=0):
        done = run_program(*words, cwd=tmp_path, PYTHONPATH=None, PIP_QUIET="1")
        assert done.returncode == status, done.stdout[-2000:] + done.stderr[-2000:]
        return done.stdout + done.stderr

    pip, program, package = tmp_path / "env/bin/pip", tmp_path / "env/bin/gaudi-models", f"git+file://{ROOT}"
    run(sys.executable, "-m", "venv", "env")
    if source == "wheel":
        run("git", "clone", ROOT, "clone")  # so that no build folder is left in the checkout
        run(pip, "wheel", "--no-deps", "./clone")
        [package] = tmp_path.glob("*.whl")
    run(pip, "install", "--no-compile", "-c", ROOT / "constraints.txt", package)
    model = ["--model", TINY["llama"].checkpoint().folder, "--device", "cpu"]
    assert "Throughput" in run(program, "generate", *model, "--max_new_tokens", 4)
    assert "10 pass" in run(program, "check", *model, "--report-dir", "reports")
    assert (tmp_path / "reports/report.html").exists()
    night = "nightly", "--device", "hpu-emulated", "--hpu-mode", "eager", "--workers", 1
    assert (
        run(
            program,
            *night,
            "--case",
            "gemma-tiny-flash-reuse-bucket_internal-tp1-bf16-compile",
            "-k",
            "not lm_eval and not training",
        ).count(" passed  ")
        == 3
    )
    assert "needs the extra eval" in run(program, "eval", *model, "-o", "out.json", status=2)
