"""A nightly on a host that has lost a card, and the Makefile's two runs."""

import shutil
import sys

import pytest

from gaudi_models.devices import cards
from gaudi_models.devices.choosing import require_devices
from gaudi_models.errors import DeviceError
from gaudi_models.report.writing import write_report
from gaudi_models.suite.results import Outcome, Status
from gaudi_models.suite.session import outcome_of
from tests.helpers import run_program
from tests.hpu.test_host import FOUR_CARDS
from tests.suite.projects import TESTS, Project, green_files
from tests.triage.runs import CASES, passed, run_of


def outcome_on(ranks):
    return outcome_of(lambda: Outcome(Status.PASS, ""), lambda: require_devices("hpu", ranks)).status


@pytest.mark.parametrize(
    ("answer", "status"),
    [
        (FOUR_CARDS, 1),
        ("", 0),
        (FOUR_CARDS + "4, 0, N/A, N/A\n", 0),
        (FOUR_CARDS + "N/A, N/A, N/A, N/A\n", 0),
        (FOUR_CARDS + "4, 0, HL-225, 0\n", 0),
        (FOUR_CARDS + "4, 7, HL-225, 98304\n", 0),
        (FOUR_CARDS + "4, 0, HL", 0),
    ],
)
def test_a_failing_or_garbled_hl_smi_excuses_no_case(gaudi_host, answer, status):
    gaudi_host(FOUR_CARDS)
    assert (outcome_on(4), outcome_on(8)) == (Status.PASS, Status.NOT_RUN)
    gaudi_host(answer, status)
    assert (outcome_on(1), outcome_on(8)) == (Status.ERROR, Status.ERROR)


def test_nor_does_one_that_hangs(gaudi_host, tmp_path, monkeypatch):
    gaudi_host(FOUR_CARDS)
    (tmp_path / "hl-smi").write_text("#!/bin/sh\nexec sleep 60\n")
    monkeypatch.setattr(cards, "_QUERY_SECONDS", 0.1)
    assert outcome_on(1) is Status.ERROR
    with pytest.raises(DeviceError, match="may be hung"):
        cards.require_cards()


@pytest.mark.parametrize(("words", "expected"), [(["--cards=4"], 0), (["--cards=5"], 2), ([], 2)])
def test_a_nightly_needs_the_cards_that_it_expects(gaudi_host, tmp_path, words, expected):
    gaudi_host(FOUR_CARDS)
    project = Project(tmp_path / "project", TESTS + "pytestmark = pytest.mark.nightly\n")
    status, output = project.run("--device=hpu", "--nightly", *words)
    assert (status, "and this host has 4" in output) == (expected, bool(expected)), output


def test_a_card_that_is_lost_on_the_way_fails_the_run(gaudi_host, tmp_path):
    gaudi_host(FOUR_CARDS)
    losing = f"def test():\n    open({str(tmp_path / 'answer')!r}, 'w').write('0, 6, HL-225, 98304')\n"
    status, output = Project(tmp_path / "project", losing).run("--device=hpu")
    assert (status, "expects 4 cards, and this host has 1" in output) == (2, True), output


def make_test_hpu(folder, *words):
    """With an environment that is already built, or one that cannot be."""
    places = [f"REPORTS={folder}", f"HPU_VENV={folder}", f"PYTHON={sys.executable}"]
    return run_program("make", "test_hpu", *places, *words, MAKEFLAGS=None, ARGS=None)


def test_make_leaves_nothing_green_on_a_host_that_lacks_cards(gaudi_host, tmp_path):
    gaudi_host(FOUR_CARDS)
    halves = [tmp_path / "hpu-accuracy", tmp_path / "hpu-throughput"]
    for half in halves:
        write_report(half, run_of([passed(CASES[0])]))
        shutil.copy(half / "junit.xml", f"{half}.xml")
    done = make_test_hpu(tmp_path)
    assert (done.returncode, "expects 8 cards, and this host has 4" in done.stderr) == (2, True)
    assert [green_files(half, half.with_suffix(".xml")) for half in halves] == [[], []]


@pytest.mark.parametrize(
    ("accuracy", "throughput", "expected"), [(0, 0, 0), (1, 2, 1), (2, 1, 1), (137, 0, 2), (0, 5, 2)]
)
def test_a_regression_of_either_run_outranks_trouble(gaudi_host, tmp_path, accuracy, throughput, expected):
    gaudi_host(FOUR_CARDS)
    (python := tmp_path / "bin/python").parent.mkdir()
    python.write_text(f'#!/bin/sh\ncase "$*" in *"--cards 4 -n"*) exit {accuracy};; *) exit {throughput};; esac\n')
    python.chmod(0o755)
    (tmp_path / ".installed").touch()
    done = make_test_hpu(tmp_path, "CARDS=4")
    assert done.stderr.endswith(f"Error {expected}\n") if expected else done.returncode == 0, done.stderr
