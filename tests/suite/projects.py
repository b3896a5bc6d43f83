"""A user's project of made-up tests, on which pytest itself runs in about a second."""

import json
import os
from xml.etree import ElementTree

from gaudi_models.errors import GaudiModelsError
from gaudi_models.report.run_file import read_run
from tests.helpers import ROOT, run_program

# SCRIPT maps a moment to what happens then: "collection", or a test's number and phase, as in "2 call".
_CONFTEST = """
import json, os, signal
import pytest
from gaudi_models.suite.evidence import Evidence, Judged
from gaudi_models.suite.results import Outcome, Status

pytest_plugins = ["gaudi_models.plugin"]

def at(moment):
    event = json.loads(os.environ.get("SCRIPT", "{}")).get(moment, "PASS")
    if event.startswith("SIG"):
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        os.kill(os.getpid(), signal.Signals[event])
    if event == "exit":
        pytest.exit("enough", returncode=0)
    if event == "raise":
        raise RuntimeError("planted")
    judged = Judged(3, 96, 1, 8, ["a row was cut"]) if event in ("PASS", "REGRESSION") else Judged()
    return Outcome(Status[event], "as scripted", evidence=Evidence(judged=judged))

def pytest_collection_finish():
    at("collection")

@pytest.fixture
def outcome(request):
    number = request.node.callspec.indices.popitem()[1]
    at(f"{number} setup")
    yield lambda: at(f"{number} call")
    at(f"{number} teardown")
"""
TESTS = """
import pytest

@pytest.mark.parametrize("number", range(4))
def test(number, outcome, expect_pass):
    expect_pass(outcome())
"""
CASES = "def test(output_case, outcome, expect_pass):\n    expect_pass(outcome())\n"


class Project:
    def __init__(self, folder, tests=TESTS):
        self.folder, self.reports = folder, folder / "reports"
        folder.mkdir(exist_ok=True)
        (folder / "pytest.ini").write_text("[pytest]\naddopts = -p no:cacheprovider --device cpu --locate 0\n")
        (folder / "conftest.py").write_text(_CONFTEST)
        (folder / "test_it.py").write_text(tests)

    def run(self, *words, script=None, **variables):
        path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
        settings = {"SCRIPT": json.dumps(script or {}), "PYTHONPATH": path, "GAUDI_MODELS_REPORTS": None}
        done = run_program("pytest", "--junitxml=own.xml", *words, cwd=self.folder, **settings | variables)
        return done.returncode, done.stdout + done.stderr

    def green_files(self):
        return green_files(self.reports, self.folder / "own.xml")


def green_files(reports, *more_junit):
    """Those that a reader would take for a pass."""
    green = [path.name for path in (reports / "junit.xml", *more_junit) if _is_green_junit(path)]
    green += [name for name in ("summary.md", "report.html") if "passed" in _headline(reports / name)]
    try:
        return [*green, "run.json"] if read_run(reports).verdict == "passed" else green
    except GaudiModelsError:
        return green


def _is_green_junit(path):
    suite = ElementTree.parse(path).find("testsuite")
    counted = (suite.get("failures"), suite.get("errors")) != ("0", "0")
    return not (counted and (suite.findall("testcase/error") or suite.findall("testcase/failure")))


def _headline(path):
    return next(line for line in path.read_text().splitlines() if line.startswith(("## ", "<title>")))
