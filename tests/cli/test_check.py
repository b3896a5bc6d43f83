import pytest

from gaudi_models.cli.main import main
from gaudi_models.suite.cases import selection
from gaudi_models.suite.samples.specs import TINY
from gaudi_models.suite.session import Suite


@pytest.fixture
def check(capsys):
    def run(model):
        status = main(["check", "--device", "cpu", "--model", str(model)])
        return status, "".join(capsys.readouterr())

    return run


def test_a_checkpoint_with_no_stored_baseline_passes(check, make_tiny):
    status, output = check(make_tiny("mistral", num_hidden_layers=1))
    assert status == 0, output
    assert "10 pass in" in output


def test_a_fault_exits_with_1(check, monkeypatch):
    healthy, fault = Suite.check_outputs, "tests.faults:causal_flag_forgets_padding"
    monkeypatch.setattr(Suite, "check_outputs", lambda suite, case: healthy(suite.with_fault(fault), case))
    monkeypatch.setattr(
        "gaudi_models.suite.cases.listed.check_cases", lambda *a, **k: selection.check_cases(*a, **k)[:-1:2]
    )
    status, output = check(TINY["gemma"].checkpoint().folder)
    verdicts = {"flash_causal" in line: "REGRESSION" in line for line in output.splitlines() if "-tp1-" in line[:70]}
    assert status == 1
    assert verdicts[False] is False
    assert "first bad step 1" in output


def test_a_broken_checkpoint_exits_with_2(check, make_tiny):
    (folder := make_tiny("mistral")).joinpath("model.safetensors").unlink()
    status, output = check(folder)
    assert status == 2
    assert "has no .safetensors weights" in output
