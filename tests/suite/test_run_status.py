"""What pytest's exit status and last lines say of a run that reached its end."""

from xml.etree import ElementTree

import pytest

from tests.suite.projects import CASES, Project

IDS = [f"--case=gemma-tiny-{path}-reuse-bucket_internal-tp1-bf16" for path in ("flash", "eager")]


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def test_everything_ends_with_what_was_judged(tmp_path):
    project = Project(tmp_path, CASES)
    status, output = project.run(*IDS, script={"1 call": "NOT_RUN"})
    closing = [
        "Judged: 1 case, 3 rows, 96 steps.",
        "Not judged: 1 case, 1 row, 8 steps.",
        "- 1 skipped, not run: as scripted",
        "- part of 1 case: a row was cut",
    ]
    assert (status, output.splitlines()[-5:-1]) == (0, closing)
    assert list(filter(None, (project.reports / "summary.md").read_text().splitlines()))[-4:] == closing
    assert (project.reports / "report.html").read_text().splitlines()[-6:-2] == [f"<p>{line}</p>" for line in closing]
    for path in (project.reports / "junit.xml", tmp_path / "own.xml"):
        assert ElementTree.parse(path).find("testsuite")[-1].text.splitlines() == closing


@pytest.mark.parametrize(
    ("words", "status"), [(["-k", "nothing"], "PASS"), ([], "NOT_RUN"), ([], "UNAVAILABLE")], ids=str
)
def test_a_run_that_judged_nothing_exits_with_2(project, words, status):
    found, output = project.run(*words, script={f"{number} call": status for number in range(4)}, CI=None)
    assert (found, project.green_files()) == (2, [])
    assert "Nothing was judged" in output


@pytest.mark.nightly
@pytest.mark.parametrize(("outcome", "expected"), [("PASS", 2), ("REGRESSION", 1)])
@pytest.mark.parametrize("blocked", ["reports", "reports/report.html", "junit"])
def test_a_report_that_cannot_be_written_is_trouble_and_hides_no_regression(project, blocked, outcome, expected):
    if blocked.endswith("html"):
        (project.folder / blocked).mkdir(parents=True)
    else:
        (project.folder / blocked).touch()
    status, output = project.run("--junitxml=junit/own.xml", script={"1 call": outcome})
    assert (status, "cannot write" in output) == (expected, True), output
    assert blocked == "reports" or "on cpu: passed" not in (project.reports / "summary.md").read_text()


def test_quant_config_is_not_ignored(project):
    status, output = project.run(QUANT_CONFIG="maxabs_quant.json")
    assert status == 2
    assert "QUANT_CONFIG is set" in output
    assert "gaudi-models signoff" in output
