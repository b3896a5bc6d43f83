"""What the CUDA backend asks of torch, seen through a stand-in for torch.cuda. No GPU runs here."""

import gc
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import pytest
import torch

from gaudi_models.base.options import RunOptions
from gaudi_models.runtime.backends.cuda import CudaBackend
from gaudi_models.runtime.parallel import group


class Graph:
    """As in torch, a graph that is given no pool makes its own."""

    own = None

    def pool(self):
        return self.own


@pytest.fixture
def cuda():
    pools = []

    def capture(graph, pool=None):
        graph.own = pool or object()
        pools.append(graph.own)
        return MagicMock()

    stand_in = MagicMock(CUDAGraph=Graph, graph=capture, pools=pools)
    stand_in.device_count.return_value, stand_in.get_device_capability.return_value = 1, (9, 0)
    with patch.object(torch, "cuda", stand_in), patch.object(torch.backends, "cudnn", MagicMock(allow_tf32=True)):
        yield stand_in


def test_live_graphs_share_one_pool_and_a_dead_ones_is_not_used_again(cuda):
    backend = CudaBackend(RunOptions(device="cuda", graphs=True))
    kept = [backend.record(torch.neg, [torch.ones(length)]) for length in (1, 2)]
    kept.clear()
    gc.collect()
    backend.record(torch.neg, [torch.ones(3)])
    assert cuda.pools[0] is cuda.pools[1] is not cuda.pools[2]


def test_fp32_convolutions_are_not_tf32(cuda):
    CudaBackend(RunOptions(device="cuda", dtype="float32"))
    assert torch.backends.cudnn.allow_tf32 is False


def test_graphs_are_gone_and_the_gpu_is_idle_before_the_ranks_part(cuda):
    events = []

    class Runner:
        def __del__(self):
            events.append("dropped")

    cuda.synchronize = lambda: events.append("idle")
    with (
        patch.object(group, "_world", group.RankGroup(0, 2, SimpleNamespace(barrier=lambda: None))),
        patch.object(torch.distributed, "destroy_process_group", lambda: events.append("parted")),
    ):
        gc.collect()  # Otherwise a collection may come by chance.
        runner = Runner()
        runner.graph = runner  # A runner and its graphs refer to each other.
        del runner
        group.leave_ranks()
    assert events == ["dropped", "idle", "parted"]
