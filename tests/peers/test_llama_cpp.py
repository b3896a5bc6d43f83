"""--engine openai against llama.cpp's server, on loopback."""

import contextlib

import pytest

from benchmarks.gguf_file import write_gguf
from benchmarks.llama_cpp import KEY, llama_server
from gaudi_models.runtime.models.checkpoint import DecoderCheckpoint
from gaudi_models.suite.samples.specs import SMALL_MODEL
from tests.helpers import run_program

IN_FP32 = ("--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off")


@pytest.fixture(scope="module")
def model_file(real_weights, tmp_path_factory):
    write_gguf(DecoderCheckpoint(real_weights.folder), path := tmp_path_factory.mktemp("gguf") / "model.gguf")
    return path


@contextlib.contextmanager
def server(model_file, *flags):
    with llama_server(model_file, "-np", "4", *IN_FP32, *flags) as url:
        yield f"{url}/v1"


def judge(url, *workloads, key=KEY):
    cases = [f"--case=llama-small-flash-no_reuse-bucket_none-tp1-fp32{workload}" for workload in workloads]
    engine = ("--engine", "openai", "--base-url", url, "--server-dtype", "float32")
    return run_program("pytest", "tests/test_matrix.py", *engine, *cases, OPENAI_API_KEY=key)


def test_a_healthy_server_passes_in_fp32_greedy_and_sampled(model_file):
    with server(model_file) as url:
        done, refused = judge(url, "", "-chat"), judge(url, "", key="another-key")
    assert (done.returncode, "2 passed" in done.stdout) == (0, True), done.stdout
    assert refused.returncode == 2
    assert "answered 401" in refused.stdout
    assert "another-key" not in refused.stdout + refused.stderr


def test_check_finds_a_server_whose_rope_base_is_wrong(model_file):
    with server(model_file, "--rope-freq-base", "50000") as url:
        flags = ("--engine", "openai", "--base-url", url, "--server-dtype", "float32")
        done = run_program("gaudi-models", "check", "--model", SMALL_MODEL, *flags, OPENAI_API_KEY=KEY)
    assert done.returncode == 1, done.stdout + done.stderr
    assert "log-probability error" in done.stdout
