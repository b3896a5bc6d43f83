"""The ranks that hold one model, and the collectives between them."""

import gc
import os
import socket
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed
import torch.nn.functional as F
from torch import Tensor

from gaudi_models.devices.launch import (
    RENDEZVOUS_VARIABLE,
    keep_to_loopback_on_one_host,
    launched_world_size,
    on_one_host,
)
from gaudi_models.errors import DeviceError, require_extra
from gaudi_models.runtime.backends.base import Backend
from gaudi_models.runtime.parallel import gloo


@dataclass
class RankGroup:
    rank: int = 0
    size: int = 1
    comm: Any = torch.distributed  # or deepspeed.comm, which has the same functions
    collectives: int = 0

    def sum(self, partial: Tensor) -> Tensor:
        """May overwrite `partial`."""
        if torch.compiler.is_compiling():
            return _sum_over_ranks(partial)
        self.collectives += 1
        total = partial.contiguous()
        if total.is_cpu:
            gloo.all_reduce(self.comm, total)
        else:
            self.comm.all_reduce(total)
        return total

    def start_sum(self, partial: Tensor) -> Callable[[], Tensor]:
        """As `sum`, and the caller goes on until it asks for the result. A compiled region schedules for itself."""
        if torch.compiler.is_compiling():
            summed = _sum_over_ranks(partial)
            return lambda: summed
        self.collectives += 1
        total = partial.contiguous()
        work = self.comm.all_reduce(total, async_op=True)

        def finish() -> Tensor:
            work.wait()
            return total

        return finish

    def concatenate(self, part: Tensor, widths: list[int]) -> Tensor:
        """Joins the last axis, of which each rank has its `widths[rank]`."""
        self.collectives += 1
        padded = F.pad(part, (0, max(widths) - widths[self.rank])).contiguous()
        parts = [torch.empty_like(padded) for _ in widths]
        self.comm.all_gather(parts, padded)
        return torch.cat([each[..., :width] for each, width in zip(parts, widths, strict=True)], dim=-1)

    def largest(self, value: Tensor) -> Tensor:
        """Element by element, over the ranks."""
        return value if self.size == 1 else self.concatenate(value[..., None], [1] * self.size).amax(-1)

    def agree(self, value: Tensor) -> Tensor:
        """Rank 0's value, on every rank."""
        if self.size > 1:
            self.collectives += 1
            self.comm.broadcast(value, 0)
        return value


# A process belongs to one group for life.
_world = RankGroup()


@torch.library.custom_op("gaudi_models::sum_over_ranks", mutates_args=())
def _sum_over_ranks(partial: Tensor) -> Tensor:
    """Opaque to the compiler, so that a compiled layer stays one graph whichever library carries the sum."""
    return _world.sum(partial.clone())


@_sum_over_ranks.register_fake
def _(partial: Tensor) -> Tensor:
    return partial.new_empty(partial.shape)


def join_ranks(backend: Backend, deepspeed: bool = False) -> RankGroup:
    """The group that a launcher put this process in, or that the caller has set up; alone, if there is none."""
    joined = torch.distributed.is_initialized()
    size = torch.distributed.get_world_size() if joined else launched_world_size()
    if size == 1:
        return _world
    rank = torch.distributed.get_rank() if joined else int(os.environ["RANK"])
    if _world.size == 1 and (backend.collective_library == "gloo" or backend.emulated):
        gloo.yield_to_the_sender()
    if not joined:
        _meet(backend.collective_library, rank, size, deepspeed)
    if deepspeed:
        comm = start_deepspeed(backend, rank, size)
        _world.comm = _world.comm if joined else comm
    _world.rank, _world.size = rank, size
    return _world


def leave_ranks() -> None:
    """Call on every rank once its model is dropped, so that none leaves while another still needs it."""
    if _world.size > 1:
        gc.collect()  # A live CUDA graph that holds a collective makes the group's end hang.
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        _world.comm.barrier()
        torch.distributed.destroy_process_group()
        _world.rank, _world.size = 0, 1


def _meet(library: str, rank: int, size: int, deepspeed: bool) -> None:
    """DeepSpeed starts torch's group in its own way, unless the meeting has to be kept to loopback."""
    keep_to_loopback_on_one_host()
    if store := _loopback_store(rank, size):
        torch.distributed.init_process_group(library, store=store, rank=rank, world_size=size)
    elif not deepspeed:
        torch.distributed.init_process_group(library, _rendezvous(), rank=rank, world_size=size)


def _loopback_store(rank: int, size: int) -> Any:
    """Under deepspeed's launcher rank 0 hosts the meeting, and torch would have it listen on every interface."""
    hosted_elsewhere = RENDEZVOUS_VARIABLE in os.environ or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    if hosted_elsewhere or not on_one_host() or os.environ.get("MASTER_ADDR") not in ("127.0.0.1", "localhost"):
        return None
    address = "127.0.0.1", int(os.environ["MASTER_PORT"])
    try:
        listener = socket.create_server(address).detach() if rank == 0 else None
    except OSError as error:
        raise DeviceError(
            f"the ranks cannot meet on port {address[1]} ({error.strerror}); set --master_port"
        ) from error
    return torch.distributed.TCPStore(*address, size, rank == 0, timedelta(minutes=30), master_listen_fd=listener)


def _rendezvous() -> str:
    return os.environ.get(RENDEZVOUS_VARIABLE, "env://")


def start_deepspeed(backend: Backend, rank: int, size: int) -> Any:
    """On top of torch's process group, if there is one already."""
    os.environ.setdefault("DS_ACCELERATOR", backend.device.type)  # or it takes any accelerator that it finds
    require_extra("deepspeed", "DeepSpeed, which `--parallel_strategy tp` and --world-size do without,")
    was_deterministic = torch.are_deterministic_algorithms_enabled()
    import deepspeed

    # Its shared-memory all-reduce is not used, yet would be compiled at start-up and leave files in /dev/shm.
    getattr(deepspeed.ops, "__compatible_ops__", {})["deepspeed_shm_comm"] = False
    deepspeed.init_distributed(
        backend.collective_library, auto_mpi_discovery=False, init_method=_rendezvous(), rank=rank, world_size=size
    )
    # On a Gaudi it has turned them on, and every later case of this rank would run other kernels.
    torch.use_deterministic_algorithms(was_deterministic)
    return deepspeed.comm
