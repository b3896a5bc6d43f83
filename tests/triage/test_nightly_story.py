"""A red run, declared known, then mended: through pytest itself."""

import re
import shlex
import shutil

import pytest

from gaudi_models.report.run_file import read_run
from tests.helpers import ROOT, run_program

SOUND, BROKEN = (f"gemma-tiny-{path}-reuse-bucket_internal-tp1-bf16" for path in ("flash", "flash_causal"))
PLANT = "--plant=tests.faults:causal_flag_forgets_padding"


@pytest.mark.nightly
def test_red_then_known_then_mended(tmp_path, command):
    baselines, reports = shutil.copytree(ROOT / "baselines", tmp_path / "my baselines"), tmp_path / "reports"

    def run(*more):
        places = (f"--baselines={baselines}", f"--report-dir={reports}")
        done = run_program(
            "pytest", "-pno:cacheprovider", "--device=cpu", *places, "--case", SOUND, "--case", BROKEN, *more
        )
        return done.returncode, done.stdout, {each.id: each for each in read_run(reports).results}

    status, output, results = run(PLANT, "-n1")
    assert status == 1
    assert "Where: layer 0, attention mask" in output
    assert len(results[BROKEN].location.by_layer) == 2
    assert "**flash_causal with padding, gemma-tiny**" in (reports / "summary.md").read_text()
    assert f"--baselines={shlex.quote(str(baselines))}" in results[BROKEN].rerun
    printed = shlex.split(re.search("Find the cause: gaudi-models (.*)", output)[1])
    assert command(*printed, "--replay")[0] == 1

    command("baselines", "known", "add", "*-flash_causal-*", "--reason", "ticket 12", "--baselines", baselines)
    status, output, results = run(PLANT)
    assert (status, results[BROKEN].status_name, results[SOUND].status_name) == (0, "KNOWN", "PASS")

    status, output, results = run()
    assert (status, results[BROKEN].status_name) == (1, "UNEXPECTED_PASS")
    assert "baselines known remove '*-flash_causal-*'" in output
    assert len(list((reports / "history").iterdir())) == 3
