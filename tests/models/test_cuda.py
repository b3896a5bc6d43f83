"""Graphs and compilation on a GPU. `pytest --device cuda` runs the matrix there."""

import pytest

from gaudi_models.base.options import RunOptions
from gaudi_models.base.request import Request
from gaudi_models.devices.choosing import resolve_device
from gaudi_models.engines.workers import jobs
from gaudi_models.suite.cases.case import Case
from gaudi_models.suite.results import Status
from gaudi_models.suite.samples.specs import TINY, TINY_GPTQ
from tests.helpers import CACHE_MODES, PROMPTS, transformers_tokens

pytestmark = pytest.mark.skipif(resolve_device("auto") != "cuda", reason="there is no CUDA device")


@pytest.mark.parametrize("mode", CACHE_MODES)
@pytest.mark.parametrize("family", ["mistral", "qwen2_moe"])
def test_replayed_graphs_give_transformers_tokens(suite, family, mode):
    folder = str(TINY[family].checkpoint().folder)
    setup = jobs.Setup(folder, RunOptions(device="cuda", attention="flash", graphs=True, **CACHE_MODES[mode]))
    for prompts in (PROMPTS, PROMPTS[::-1]):
        [found] = suite.workers.pool(1).call(jobs.serve_freely, setup, Request(prompts, 24), seconds=600)
        assert found == transformers_tokens(folder, prompts, 24)


@pytest.mark.parametrize("fast_path", ["", "graphs"])
@pytest.mark.parametrize(("spec", "fp8"), [(TINY["gemma"], "maxabs_hw"), (TINY_GPTQ["llama"], "")])
def test_the_fp8_and_int4_matmuls(suite, spec, fp8, fast_path):
    outcome = suite.check_outputs(Case(spec, fast_path=fast_path, fp8=fp8))
    assert outcome.status is Status.PASS, outcome.summary
