"""A nightly on a host that has lost a card, and its stages."""

import shutil
import sys
from unittest.mock import patch

import pytest

from gaudi_models.cli import nightly
from gaudi_models.devices import cards
from gaudi_models.devices.choosing import require_devices
from gaudi_models.errors import DeviceError
from gaudi_models.report.judged import closing_lines
from gaudi_models.report.writing import finish_report, write_report
from gaudi_models.suite.results import Outcome, Result, Status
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
    stages = [tmp_path / f"hpu-{stage}" for stage in ("contract", "accuracy", "throughput")]
    for stage in stages:
        write_report(stage, run_of([passed(CASES[0])]))
        shutil.copy(stage / "junit.xml", f"{stage}.xml")
    done = make_test_hpu(tmp_path)
    assert (done.returncode, "expects 8 cards, and this host has 4" in done.stderr) == (2, True)
    assert [green_files(stage, stage.with_suffix(".xml")) for stage in stages] == [[]] * 3


@pytest.mark.parametrize(
    ("statuses", "expected"), [((0, 0, 0), 0), ((0, 1, 2), 1), ((2, 2, 1), 1), ((0, -9, 0), 2), ((1, 0, 5), 1)]
)
def test_every_stage_runs_and_a_regression_of_any_outranks_trouble(command, tmp_path, statuses, expected):
    with patch.object(nightly, "_wait_for", side_effect=statuses) as pytest_runs:
        words = "--device", "hpu-emulated", "--reports", tmp_path, "--sizes", "2x8+2", "-k", "gemma", "--budget", "1h"
        assert command("nightly", *words)[0] == expected
    contract, accuracy, throughput = (" ".join(call.args[0]) for call in pytest_runs.call_args_list)
    assert ("--gate contract" in contract, "--budget" in contract) == (True, False)
    assert ("-k gemma --budget=28" in accuracy, "--sizes" in accuracy) == (True, False)
    assert "--propose-thresholds --sizes=2x8+2 -k gemma" in throughput


def test_a_broken_contract_is_ours_unless_it_has_held_before(tmp_path):
    def night(day, **statuses):
        results = [Result(name, "contract", status, "said") for name, status in statuses.items()]
        return closing_lines(finish_report(tmp_path, run_of(results, day)))

    night(1, old="PASS")
    old, new, *_ = night(2, old="REGRESSION", new="REGRESSION")
    assert ("it held on 2026-01-01" in old, "suspect an assumption of gaudi-models" in new) == (True, True)
