"""Graphs and compilation on a GPU. `pytest --device cuda` runs the matrix there."""

import pytest

from gaudi_models.devices import resolve_device
from gaudi_models.options import Request, RunOptions
from gaudi_models.suite import jobs
from gaudi_models.suite.subjects import TINY
from tests.helpers import CACHE_MODES, PROMPTS, transformers_tokens

pytestmark = pytest.mark.skipif(resolve_device("auto") != "cuda", reason="not run: there is no CUDA device")


@pytest.mark.parametrize("mode", CACHE_MODES)
@pytest.mark.parametrize("family", ["mistral", "qwen2_moe"])
def test_replayed_graphs_give_transformers_tokens(suite, family, mode):
    folder = str(TINY[family].checkpoint().folder)
    setup = jobs.Setup(folder, RunOptions(device="cuda", attention="flash", graphs=True, **CACHE_MODES[mode]))
    for prompts in (PROMPTS, PROMPTS[::-1]):
        [found] = suite.pool(1).call(jobs.serve_freely, (setup, Request(prompts, 24)), 600)
        assert found == transformers_tokens(folder, prompts, 24)
