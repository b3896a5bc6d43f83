"""A real vLLM on loopback: healthy, with planted faults, and wrongly set up. `make test_vllm` runs these."""

import contextlib
import json
import os
import re
from pathlib import Path
from statistics import median

import psutil
import pytest

from gaudi_models.engines.protocol import EngineChoice, Launch, Server, Setup
from gaudi_models.engines.serving.engine import ServerEngine
from gaudi_models.engines.serving.load import time_wave
from gaudi_models.engines.serving.process import ServerProcess
from gaudi_models.engines.serving.vllm import serving_command, serving_environment
from gaudi_models.runtime.models.checkpoint import DecoderCheckpoint
from gaudi_models.suite.cases.case import Case
from gaudi_models.suite.cases.platform import Platform
from gaudi_models.suite.cases.workloads import TRAFFIC
from gaudi_models.suite.evidence import CHOICE, DRAWS, FAILURE, NUMBERS, PROMPT, TEXT
from gaudi_models.suite.gates.throughput.gate import timed_load
from gaudi_models.suite.results import Status
from gaudi_models.suite.samples.adapters import build_adapter
from gaudi_models.suite.samples.specs import SMALL_MODEL, custom_spec
from gaudi_models.suite.samples.tiny import build_tiny, wide_settings
from gaudi_models.suite.session import temporary_suite
from tests.formats.files import edit_tensors
from tests.helpers import run_program

PYTHON = os.environ.get("VLLM_PYTHON", "")
PLUGIN = Path(__file__).with_name("vllm_plugin")


@contextlib.contextmanager
def vllm(model, scratch, *flags):
    """Yields the base URL, and the file that names the planted fault. The server is small, as the suite starts it."""
    assert PYTHON, "set VLLM_PYTHON, or run make test_vllm"
    (fault := scratch / "fault").write_text("")
    launch, spec = Launch(Server(""), PYTHON, flags), custom_spec(str(model))
    case = Case(spec, reuse_cache=False, bucketing="none", prefix_cache=True, chunked_prefill=True, small_cache=True)
    setup = Setup(str(spec.files().folder), case.options("cpu"), engine=EngineChoice("vllm", launch=launch))
    planted = {"PYTHONPATH": str(PLUGIN), "PLANTED_FAULT": str(fault), "TORCHDYNAMO_DISABLE": "1"}
    environment = serving_environment(setup, scratch) | planted
    process = ServerProcess(serving_command(setup, launch), environment, launch.client, scratch / "vllm.log")
    try:
        process.wait_until_up()
        yield process.connection.server.base_url, fault
    finally:
        process.stop()


@contextlib.contextmanager
def judging(model, url, reports, rounds=()):
    with temporary_suite(Platform(engine=EngineChoice("openai", "", Server(url), rounds)), reports=reports) as suite:
        yield lambda workload: suite.check_outputs(Case(custom_spec(str(model)), workload=workload).plain())


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """Its first layer's values lie beyond FP8's range, as some of Qwen2-7B's do."""

    def enlarge(tensors):
        tensors["model.layers.0.self_attn.v_proj.weight"] *= 1024
        tensors["model.layers.0.self_attn.o_proj.weight"] /= 1024

    folder, adapter = tmp_path_factory.mktemp("model"), tmp_path_factory.mktemp("adapter")
    build_tiny("mistral", folder, **wide_settings("mistral"))
    edit_tensors(folder, enlarge)
    build_adapter("lora", DecoderCheckpoint(folder), adapter)
    return folder, adapter


@pytest.fixture(scope="module")
def served(tiny, tmp_path_factory):
    (folder, adapter), scratch = tiny, tmp_path_factory.mktemp("served")
    with (
        vllm(folder, scratch, "--enable-lora", "--lora-modules", f"tuned={adapter}") as (url, fault),
        judging(folder, url, scratch) as judge,
    ):
        yield url, fault, judge


@pytest.mark.parametrize("workload", ["mixed", "chat", *TRAFFIC])
def test_with_no_fault_each_case_passes_and_proves_its_paths(served, workload):
    outcome = served[2](workload)
    assert (outcome.status, outcome.evidence.judged.reasons) == (Status.PASS, []), outcome.summary


@pytest.mark.parametrize(
    ("name", "workload", "symptom"),
    [
        ("V01", "preemption", NUMBERS),
        ("V02", "prefixes", NUMBERS),
        ("V03", "blocks", NUMBERS),
        ("V04", "preemption", NUMBERS),
        ("V05", "arrivals", NUMBERS),
        ("V06", "arrivals", NUMBERS),
        ("V07", "mixed", NUMBERS),
        ("V08", "arrivals", NUMBERS),
        ("V09", "blocks", NUMBERS),
        ("V10", "neighbours", NUMBERS),
        ("V11", "neighbours", CHOICE),
        ("V12", "seeds", DRAWS),
        ("own_adapter", "neighbours", NUMBERS),
        ("V13", "api", PROMPT),
        ("V14", "api", TEXT),
    ],
)
def test_a_planted_fault_turns_its_case_red(served, name, workload, symptom):
    _, fault, judge = served
    fault.write_text(name)
    outcome = judge(workload)
    fault.write_text("")
    print(name, outcome.summary)
    assert outcome.status is Status.REGRESSION, outcome.summary
    assert symptom in outcome.evidence.symptoms, outcome.summary


def test_an_fp8_cache_that_clips_is_red_though_it_is_stated(served, tiny, tmp_path):
    url, fault, _ = served
    with judging(tiny[0], url, tmp_path, ("cache",)) as judge:
        fault.write_text("V15")
        outcome = judge("prefixes")
        fault.write_text("")
    assert (outcome.status, outcome.evidence.symptoms[0]) == (Status.REGRESSION, NUMBERS), outcome.summary


def test_vllms_own_crash_is_a_regression(served):
    """It is the last test of that server."""
    _, fault, judge = served
    fault.write_text("own_crash")
    assert judge("seeds_chunked").evidence.symptoms == [FAILURE]


@pytest.mark.parametrize(("family", "ranks"), [("llama", 1), ("qwen2_moe", 4)])
def test_the_suite_starts_vllm_and_stops_it(tmp_path, family, ranks):
    words = "--engine", "vllm", f"--engine-python={PYTHON}", f"--report-dir={tmp_path}", "--world-size", ranks
    done = run_program("pytest", *words, "-k", f"{family}-tiny and prefixes", TORCHDYNAMO_DISABLE="1")
    assert (done.returncode, "1 passed" in done.stdout) == (0, True), done.stdout
    [log] = (tmp_path / "logs").iterdir()
    assert f"--tensor-parallel-size {ranks}" in log.read_text()
    assert not any(psutil.pid_exists(int(pid)) for pid in set(re.findall(r" pid=(\d+)", log.read_text())))


def test_a_wrong_rope_base_and_another_chat_template_are_named(tmp_path):
    (template := tmp_path / "other.jinja").write_text("{% for m in messages %}{{ m.content }}\n{% endfor %}")
    rope = json.dumps({"rope_parameters": {"rope_type": "default", "rope_theta": 10000}})
    with (
        vllm(SMALL_MODEL, tmp_path, "--hf-overrides", rope, "--chat-template", str(template)) as (url, _),
        judging(SMALL_MODEL, url, tmp_path) as judge,
    ):
        outcome = judge("api")
    assert outcome.status is Status.REGRESSION
    assert "as if the rope base were 10,000, where the checkpoint has 100,000" in outcome.summary
    assert "chat template is not the checkpoint's" in outcome.evidence.findings[PROMPT]


def test_real_weights_pass_three_times_and_are_timed_as_vllm_times_them(tmp_path):
    with vllm(SMALL_MODEL, tmp_path) as (url, _):
        for _ in range(3):
            done = run_program("gaudi-models", "check", "--model", SMALL_MODEL, "--engine", "openai", "--base-url", url)
            print(done.stdout)
            assert done.returncode == 0, done.stdout
            assert all(f"proved a {path}" in done.stdout for path in ("cache hit", "chunked prefill", "preemption"))
        for concurrency in (1, 4):
            runs = [timed_both_ways(url, concurrency, tmp_path) for _ in range(3)]
            for figure, pairs in zip(("ttft", "tpot", "throughput"), zip(*runs, strict=True), strict=True):
                ours, theirs = zip(*pairs, strict=True)
                print(concurrency, figure, ours, theirs)
                scatter = max(ours) - min(ours) + max(theirs) - min(theirs)
                assert abs(median(ours) - median(theirs)) <= max(scatter, 0.05 * median(theirs))


def timed_both_ways(url, concurrency, folder):
    """Returns our figure and vLLM's, for the first token's milliseconds, a later token's, and tokens per second."""
    checkpoint = custom_spec(SMALL_MODEL).files()
    choice, options = EngineChoice("openai", server=Server(url)), Case(None).options("cpu")
    engine, wave = (
        ServerEngine.open(Setup(str(checkpoint.folder), options, engine=choice)),
        timed_load(checkpoint, concurrency),
    )
    ours, [call, *_] = time_wave(engine, wave), wave.calls
    flags = {
        **{"base-url": url.removesuffix("/v1"), "model": "model", "tokenizer": checkpoint.folder},
        **{"dataset-name": "random", "random-input-len": len(call.prompt), "random-output-len": call.max_new_tokens},
        **{
            "num-prompts": len(wave.calls),
            "max-concurrency": concurrency,
            "seed": int.from_bytes(os.urandom(3), "big"),
        },
        **{"temperature": 0, "result-filename": folder / "bench.json"},
    }
    words = [word for name, value in flags.items() for word in (f"--{name}", value)]
    bench = PYTHON, "-m", "vllm.entrypoints.cli.main", "bench", "serve", "--ignore-eos", "--save-result"
    done = run_program(*bench, *words, VLLM_NO_USAGE_STATS="1", PYTHONPATH=None)
    assert done.returncode == 0, done.stderr
    theirs = json.loads((folder / "bench.json").read_text())
    mine = 1000 * ours.first_token, 1000 * ours.decode, 1 / ours.output_token
    return list(zip(mine, (theirs[key] for key in ("mean_ttft_ms", "mean_tpot_ms", "output_throughput")), strict=True))
