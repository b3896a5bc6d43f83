"""The ticket: one wrong call of a fused op, which others can run without this package."""

import sys
from dataclasses import replace

import pytest

from gaudi_models.devices.cards import driver_and_firmware
from gaudi_models.runtime.emulator import stand_in
from gaudi_models.suite.cases.case import Case
from gaudi_models.suite.gates.outputs.gate import spelt_out
from gaudi_models.suite.samples.specs import TINY, TINY_GPTQ
from gaudi_models.triage.ticket.reproduce import CALL_FILE
from gaudi_models.triage.ticket.writing import write_ticket
from tests.helpers import ROOT, run_program

EMULATED = {"hpu_mode": "eager", "emulated_card": "gaudi2"}
# The stand-in may load the emulator, and the script may import nothing but that and torch.
ONLY_THE_CARD = """
import runpy, sys
import habana_frameworks.torch
sys.modules.update(dict.fromkeys(["gaudi_models", "safetensors", "transformers"]))
sys.modules.update({name: None for name in sys.modules if name.startswith("gaudi_models.")})
runpy.run_path(sys.argv[1], run_name="__main__")
"""


def ticket(suite, case, folder, fault=None):
    scenario = spelt_out(suite.scenario(replace(case, **EMULATED)), suite.references, suite.workers)
    requests = (replace(scenario.requests[0], max_new_tokens=2),)
    return write_ticket(suite.with_fault(fault), scenario.with_workload(requests=requests), folder)


def test_the_script_shows_k01_with_nothing_but_a_card_and_the_text_keeps_secrets(suite, tmp_path, monkeypatch):
    suite.close()  # New ranks get the variables.
    monkeypatch.setenv("PT_HPU_LICENCE_KEY", "hunter22")
    monkeypatch.setenv("PT_HPU_RECIPE_CACHE_CONFIG", "/home/someone/cache,false,1024")
    said = ticket(suite, Case(TINY["qwen2"]), folder := tmp_path / "ticket", "tests.hpu.faults:default_softmax")
    suite.close()
    assert said.startswith("FusedSDPA.apply is off by 0.")
    text = (folder / "ticket.md").read_text()
    assert all(
        words in text for words in ("softmax_mode: 'None'", "q: bfloat16 [3, ", "release 1.24.1", "PT_HPU_LAZY_MODE=0")
    )
    assert not any(words in text for words in ("hunter22", "someone", "within the limit"))

    (tmp_path / "habana_frameworks.py").symlink_to(stand_in.__file__)
    card = {"GAUDI_MODELS_EMULATED_CARD": "gaudi2 1.24.1", "PYTHONPATH": f"{tmp_path}:{ROOT}"}
    done = run_program(sys.executable, "-c", ONLY_THE_CARD, folder / "reproduce.py", cwd=tmp_path, **card)
    assert (done.returncode, done.stdout.startswith("FusedSDPA.apply: relative error 0.")) == (1, True), done.stderr


@pytest.mark.parametrize(
    "case",
    [
        Case(TINY["qwen2_moe"], "flash_causal"),
        Case(TINY["qwen2"], dtype="float32"),
        Case(TINY["llama"], fp8="maxabs_hw", flash_fp8=True),
        Case(TINY_GPTQ["llama"]),
    ],
    ids=lambda case: case.id,
)
def test_no_right_kernel_is_blamed(suite, tmp_path, case):
    said = ticket(suite, case, tmp_path)
    assert (said.startswith("none, since each of the "), " 0 checked" in said) == (True, False), said


@pytest.mark.nightly
@pytest.mark.parametrize(
    ("fault", "kernel", "case"),
    [
        ("kernel_of_experts_off", "mixture_of_experts", Case(TINY["qwen2_moe"], world_size=2)),
        ("kernel_of_fp8_off", "fp8_gemm_v2", Case(TINY["llama"], fp8="maxabs_hw")),
    ],
)
def test_another_wrong_kernel_is_named_and_is_wrong_alone(suite, tmp_path, fault, kernel, case):
    assert ticket(suite, case, tmp_path, f"tests.hpu.faults:{fault}").startswith(f"{kernel} is off by 0.2")
    assert (tmp_path / CALL_FILE).exists()
    assert "within the limit" not in (tmp_path / "ticket.md").read_text()


def test_only_versions_are_taken_from_hl_smi(gaudi_host):
    card = "\tSerial Number : AM1234\n\tFirmware [SPI] Version   : Preboot version hl-gaudi2-1.24.1\n"
    gaudi_host(f"Driver Version\t\t: 1.24.1-abc\n{card}{card}")
    assert driver_and_firmware() == {"Driver": "1.24.1-abc", "Firmware [SPI]": "Preboot version hl-gaudi2-1.24.1"}
