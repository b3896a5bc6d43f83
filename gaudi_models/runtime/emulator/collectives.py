"""hccl, carried by gloo."""

import functools
import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.overrides import handle_torch_function, has_torch_function

from gaudi_models.runtime.emulator.calls import tensors_in
from gaudi_models.runtime.emulator.card import CARD, CardError
from gaudi_models.runtime.emulator.placement import on_card
from gaudi_models.runtime.parallel import gloo

_UNCHECKED = dist.distributed_c10d  # keeps the functions that `register_hccl` replaces in torch.distributed
_COLLECTIVES = (
    *("all_reduce", "all_gather", "all_gather_into_tensor", "all_to_all_single", "broadcast"),
    *("reduce", "reduce_scatter_tensor"),
)


def register_hccl() -> None:
    """As in the bridge, the variable counts only if it is set by the time of this import."""
    in_graphs = os.environ.get("PT_HPU_ENABLE_LAZY_COLLECTIVES", "").lower() in ("true", "1")
    dist.Backend.register_backend("hccl", _gloo, devices=["cpu"])
    for name in _COLLECTIVES:
        setattr(dist, name, _checked(getattr(dist, name), in_graphs))


def initialize_distributed_hpu() -> tuple[int, int, int]:
    world_size, rank, local_rank = (
        int(os.environ.get(name, default)) for name, default in (("WORLD_SIZE", 1), ("RANK", -1), ("LOCAL_RANK", -1))
    )
    return world_size, rank, local_rank


def _gloo(store: Any, rank: int, size: int, timeout: timedelta) -> Any:
    return dist.ProcessGroupGloo(store, rank, size, timeout)


def _checked(collective: Callable[..., Any], in_graphs: bool) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        if collective.__name__ == "all_reduce" and len(args) == 1 and not kwargs:
            return gloo.all_reduce(_UNCHECKED, args[0])
        if work := collective(*args, **kwargs):
            work.wait()  # a replay keeps no handle to wait on
        return work

    run.__name__ = f"{collective.__name__}_"  # torch's mark of an op that works in place

    @functools.wraps(collective)
    def call(*args: Any, **kwargs: Any) -> Any:
        tensors = tensors_in((args, kwargs))
        if not has_torch_function(tensors):  # inside another op, which has been checked as a whole
            return collective(*args, **kwargs)
        if dist.get_backend(kwargs.get("group")) == "hccl" and not all(map(on_card, tensors)):
            raise CardError(f"{collective.__name__}: hccl cannot carry a host tensor")
        if CARD.tape is not None and not in_graphs:
            raise CardError("a collective in a graph needs PT_HPU_ENABLE_LAZY_COLLECTIVES=true before hccl is imported")
        return handle_torch_function(run, tensors, *args, **kwargs)

    return call
