"""Every causal LM type of the installed transformers gets the right verdicts, or a refusal with its cause."""

from collections import Counter

import pytest

from gaudi_models.errors import GaudiModelsError
from gaudi_models.suite.results import Status
from tests.architectures.building import build, causal_types
from tests.architectures.judging import judged, runs

_PARTS = 3  # Each must reach the share by itself, so that xdist can run them apart.


def outcome(model_type, folder):
    """Returns how the type fared, and the cause."""
    try:
        made = runs(build(model_type, folder))
    except Exception as error:
        return "not built", f"{type(error).__name__}: {str(error).strip()[:120]!r}"
    try:
        healthy, damaged = judged(folder, made)
    except GaudiModelsError as error:
        return "refused", str(error)
    is_right = (healthy.status, damaged.status) == (Status.PASS, Status.REGRESSION)
    return "right" if is_right else "wrong", f"healthy: {healthy.summary}; damaged: {damaged.summary}"


@pytest.mark.nightly
@pytest.mark.parametrize("part", range(_PARTS))
def test_a_healthy_and_a_damaged_run_of_each_type(part, tmp_path):
    found = {each: outcome(each, tmp_path / each) for each in causal_types()[part::_PARTS]}
    counts = Counter(kind for kind, _ in found.values())
    others = [f"{name}: {kind}: {cause}" for name, (kind, cause) in found.items() if kind != "right"]
    print(report := "\n".join([str(dict(counts)), *others]))
    assert not counts["wrong"], report
    assert counts["right"] >= 0.9 * (counts["right"] + counts["refused"]), report
    assert counts["not built"] <= 0.15 * len(found), report
