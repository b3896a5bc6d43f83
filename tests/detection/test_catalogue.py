"""Each known fault turns an ordinary case red, for the right reason, and triage names its place."""

import pytest

from tests.detection.catalogue import FAULTS, PLACES
from tests.helpers import run_program


def test_all_thirty_are_planted():
    named = {fault.id[:3] for fault in FAULTS}
    assert named == {f"K{number:02}" for number in range(1, 31)}
    assert all(fault.cases() for fault in FAULTS)


@pytest.mark.nightly
@pytest.mark.usefixtures("real_weights", "eval_data")
@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.id)
def test_a_known_fault_is_caught_and_located(suite, fault):
    verdicts = []
    for case in fault.cases():
        outcome = fault.judge(suite, case)
        if fault.caught_by(outcome):
            assert fault.locate(suite, case, outcome) == PLACES.get(fault.id)
            return
        verdicts.append(f"{case.id}: {outcome.status.value}, {outcome.summary}")
    pytest.fail("\n".join(verdicts))


@pytest.mark.nightly
def test_the_record_command_judges_a_healthy_run(eval_data):
    words = "-m", "tests.detection.record", "--part", "healthy", "--eval-rows", 0, "--seeds", 3000, 3001
    done = run_program("python", *words, GAUDI_MODELS_EVAL_DATA=str(eval_data[1]) if eval_data else None)
    assert (done.returncode, "| false alarms | 0 of 1 |" in done.stdout) == (0, True), done.stderr[-2000:]
