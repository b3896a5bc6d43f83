"""Each known fault turns an ordinary case red, for the right reason."""

import re

import pytest

from gaudi_models.suite.selection import EvalCase
from tests.detection.catalogue import FAULTS, LEFT_OUT


def test_all_thirty_are_planted_or_left_out_with_a_reason():
    named = {fault.id for fault in FAULTS} | set(re.findall(r"K\d\d", " ".join(LEFT_OUT)))
    assert named == {f"K{number:02}" for number in range(1, 31)}
    assert all(fault.cases() for fault in FAULTS)


@pytest.mark.nightly
@pytest.mark.usefixtures("real_weights", "eval_data")
@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.id)
def test_a_known_fault_is_caught(suite, fault):
    verdicts = []
    for case in fault.cases():
        outcome = (suite.check_scores if isinstance(case, EvalCase) else suite.check_outputs)(case, fault.plant)
        if fault.caught_by(outcome):
            return
        verdicts.append(f"{case.id}: {outcome.status.value}, {outcome.summary}")
    pytest.fail("\n".join(verdicts))
