"""--engine vllm, with a stand-in for vLLM's command. tests/peers starts the real one."""

import re
from dataclasses import replace

import psutil
import pytest
from transformers import AutoConfig

from gaudi_models.engines.protocol import EngineChoice, Launch, Server, Setup
from gaudi_models.engines.serving.vllm import VllmEngine, serving_command, serving_environment
from gaudi_models.suite.cases.platform import Platform
from gaudi_models.suite.cases.selection import Selection
from gaudi_models.suite.samples.specs import WIDE, custom_spec
from gaudi_models.suite.samples.tiny import WIDE_HEADS, wide_settings
from tests.helpers import ROOT, run_program

LAUNCH = Launch(Server(""), flags=("--max-num-seqs", "7"))
ENGINE = EngineChoice("vllm", launch=LAUNCH)
STAND_IN = """
import os, subprocess, sys, threading
from tests.serving import faults, scripted

assert "RANK" not in os.environ
child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
print(f"pid={os.getpid()} pid={child.pid}", flush=True)
if "--broken" in sys.argv:
    raise ValueError("no such kernel")
with scripted.serving(getattr(faults, os.environ["KIND"])(sys.argv[2]), int(sys.argv[-1])):
    threading.Event().wait()
"""


def setups(device, **selection):
    platform = Platform(device, engine=ENGINE)
    cases = Selection(**selection, platform=platform).output_cases()
    folder = str(WIDE["qwen2_moe"].files().folder)
    kept = [case for case in cases if case.spec.family == "qwen2_moe"]
    return {case: Setup(folder, platform.options(case), case.world_size, ENGINE) for case in kept}


@pytest.mark.parametrize("device", ["cpu", "cuda", "hpu"])
def test_each_axis_is_a_flag_and_each_setting_starts_one_server(device, tmp_path_factory):
    found, started = setups(device, world_sizes=(4,), nightly=True), []
    for case, setup in found.items():
        command = " ".join(serving_command(setup, LAUNCH))
        assert VllmEngine.cannot(setup) is None
        assert f"--tensor-parallel-size 4 --dtype {case.dtype}" in command
        assert ("--enforce-eager" in command) != bool(case.fast_path)
        assert (" --enable-prefix-caching" in command) == case.prefix_cache
        assert (" --enable-chunked-prefill --max-num-batched-tokens 256" in command) == case.chunked_prefill
        assert ("--kv-cache-dtype fp8" in command) == case.fp8_cache == ("cache" in setup.options.precision)
        variables = serving_environment(setup, tmp_path_factory.mktemp("server"))
        assert ("VLLM_BUCKETING_STRATEGY" in variables) == (case.bucketing != "none")
        assert ("VLLM_CONTIGUOUS_PA" in variables) == (device == "hpu" and not case.prefix_cache)
        assert command.endswith("--max-num-seqs 7")
        started += [] if started[-1:] == [command] else [command]
    assert len(started) == len(set(started)) == 5
    assert "cannot split 8 attention heads over 3" in VllmEngine.cannot(replace(setup, world_size=3))


@pytest.mark.parametrize("family", WIDE)
def test_a_wide_checkpoint_names_no_part_that_its_family_lacks(family):
    assert wide_settings(family).keys() - WIDE_HEADS.keys() <= vars(AutoConfig.for_model(family)).keys()


@pytest.mark.nightly
@pytest.mark.parametrize(
    ("kind", "flags", "status", "words"),
    [
        ("Scripted", "", 0, "2 passed"),
        ("FailingOnLongPrompts", "", 1, "its log is"),
        ("Scripted", "--broken", 2, "the server did not start; it says 'ValueError: no such kernel'"),
    ],
)
def test_the_server_is_started_logged_and_always_stopped(folder, tmp_path, kind, flags, status, words):
    (package := tmp_path / "vllm" / "entrypoints" / "cli").mkdir(parents=True)
    (package / "main.py").write_text(STAND_IN)
    settings = f"{custom_spec(str(folder)).name}-flash-no_reuse-bucket_none-tp1-fp32-prefix_cache"
    asked = [f"--case={settings}-api", f"--case={settings}-blocks", f"--server-flags={flags}", f"--model={folder}"]
    variables = {"PYTHONPATH": f"{tmp_path}:{ROOT}", "KIND": kind}
    done = run_program(
        "pytest", "tests/test_matrix.py", "--engine=vllm", *asked, f"--report-dir={tmp_path}", **variables
    )
    assert (done.returncode, words in done.stdout) == (status, True), done.stdout
    logs = list((tmp_path / "logs").iterdir())
    assert len(logs) == 1 + bool(status)  # After a failure, the next case gets a new server.
    for pid in map(int, re.findall(r"pid=(\d+)", "".join(log.read_text() for log in logs))):
        assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
