"""Recording a step on a CPU, and replaying it."""

import pytest
import torch

from gaudi_models.base.options import RunOptions
from gaudi_models.base.request import Request
from gaudi_models.runtime.backends import create_backend
from gaudi_models.suite.samples.specs import TINY
from tests.helpers import PROMPTS, load_engine, transformers_tokens


@pytest.fixture
def backend():
    with torch.no_grad():
        yield create_backend(RunOptions(graphs=True))


def test_a_replay_follows_new_inputs_through_our_kernels_and_torchs(backend):
    weight = torch.arange(12.0).view(3, 4)

    def step(x):
        values, places = backend.linear(x + x, weight).cos().topk(2)
        values.unsqueeze_(0).mul_(3)
        return values * values, weight[places[0]], backend.unrecorded(lambda: x * x.max().item())

    replay = backend.record(step, [torch.ones(1, 4)])
    for x in torch.arange(8.0).view(2, 1, 4):
        torch.testing.assert_close(replay(x), step(x))


@pytest.mark.parametrize("read", [torch.Tensor.item, torch.nonzero, lambda x: x[x > 0]])
def test_a_step_that_reads_a_value_is_refused(backend, read):
    """A replay would keep the value that the recording saw."""
    with pytest.raises(RuntimeError, match="a graph cannot hold it"):
        backend.record(lambda x: (read(x),), [torch.ones(1)])


@pytest.mark.parametrize("family", TINY)
def test_each_family_gives_transformers_tokens(family):
    folder = TINY[family].files().folder
    generator = load_engine(folder, graphs=True).generator
    assert generator.generate(Request(PROMPTS, 12)).token_ids == transformers_tokens(folder, PROMPTS, 12)
    assert generator.backend.graph_count >= 1


def test_with_no_buckets_the_memory_of_one_shape_is_kept():
    generator = load_engine(TINY["llama"].files().folder, graphs=True).generator
    for steps in (3, 5, 9):
        generator.generate(Request(PROMPTS, steps))
    assert (len(generator.runner.kept_caches), len(generator.runner._graphs)) == (1, 1)
