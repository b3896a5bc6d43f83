"""However a run is cut short, its status is never 0 and none of its files is green."""

import random
import shutil

import pytest

from tests.suite.projects import Project

MOMENTS = ["collection", *(f"{number} {phase}" for number in range(4) for phase in ("setup", "call", "teardown"))]
CUTS = {
    "killed": ("SIGKILL", []),
    "terminated": ("SIGTERM", []),
    "interrupted": ("SIGINT", []),
    "exit_with_0": ("exit", []),
    "first_failure": ("raise", ["-x"]),
    "maxfail": ("raise", ["--maxfail=1", "-n1"]),
    "worker_crash": ("SIGKILL", ["-n1", "--max-worker-restart=0"]),
    "worker_replaced": ("SIGKILL", ["-n1", "--max-worker-restart=1"]),
    "worker_exit_with_0": ("exit", ["-n1", "--max-worker-restart=0"]),
}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("green"))
    status, output = project.run()
    assert (status, len(project.green_files())) == (0, 5), output
    return project


@pytest.fixture
def green(finished, tmp_path):
    """A project whose last run passed."""
    return Project(shutil.copytree(finished.folder, tmp_path / "project"))


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.nightly) for seed in range(1, 8))])
@pytest.mark.parametrize("cut", CUTS)
def test_a_run_cut_short_is_never_green(green, finished, command, cut, seed):
    event, words = CUTS[cut]
    moment = random.Random(f"{cut} {seed}").choice(MOMENTS)
    status, output = green.run(*words, script={moment: event})
    assert status != 0, (moment, output)
    assert green.green_files() == [], moment
    assert command("compare", finished.reports, green.reports)[0] != 0
    assert command("report", "--merge", green.reports, "--report-dir", green.folder / "whole")[0] != 0


@pytest.mark.parametrize("seed", range(8))
def test_a_truncated_record_is_never_green(green, finished, command, seed):
    record = green.reports / "run.json"
    text = record.read_text().rstrip()
    record.write_text(text[: random.Random(seed).randrange(len(text) if seed % 2 else 40)])
    assert command("compare", finished.reports, record)[0] == command("compare", record, finished.reports)[0] == 2
    assert command("report", record)[0] == 2
    whole = shutil.copytree(finished.reports, green.folder / "whole")
    assert command("report", "--merge", record, "--report-dir", whole)[0] == 2
    assert "passed" not in (whole / "summary.md").read_text()
    if seed < 2:
        status, output = green.run("--resume")
        assert (status, "nothing to resume" in output, "4 passed" in output) == (0, True, True), output


@pytest.mark.parametrize(
    "words", [["--baselines=misspelt"], ["--earlier=misspelt"], ["--plant=no.such:fault"], ["--tier=huge"]]
)
def test_a_run_that_cannot_start_leaves_nothing_green(green, words):
    status, output = green.run(*words)
    assert status not in (0, 1)
    assert words[0].partition("=")[2] in output
    assert green.green_files() == []


def test_nor_does_a_conftest_that_cannot_be_imported(green):
    (green.folder / "tests").mkdir()
    (green.folder / "tests/conftest.py").write_text("import a_missing_library")
    assert green.run()[0] not in (0, 1)
    assert green.green_files() == []


def test_a_run_may_report_against_the_one_that_it_replaces(green):
    shutil.rmtree(green.reports / "history")
    assert green.run("--earlier=reports")[0] == 0
    assert "Against the run of" in (green.reports / "summary.md").read_text()


def test_listing_the_tests_is_no_run(green):
    assert green.run("--collect-only", "--junitxml=listing.xml")[0] == 0
    assert len(green.green_files()) == 5


def test_a_regression_outranks_an_interruption(green):
    status, output = green.run(script={"0 call": "REGRESSION", "2 call": "SIGTERM"})
    assert status == 1
    assert "2 tests not reached" in output
