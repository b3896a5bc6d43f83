"""Collectives between CPU ranks. A decode step sends little, so its cost is the number of messages."""

import contextlib
import os
from typing import Any

from torch import Tensor

_SMALL_BYTES = 1 << 20


def yield_to_the_sender() -> None:
    """Call before gloo starts its threads.

    Its receiving thread spins on a lock that the sending thread holds. If waking it pre-empts the sender, as
    happens when ranks outnumber cores, a whole time slice is lost; threads under this policy never pre-empt.
    """
    with contextlib.suppress(AttributeError, OSError):  # Linux only, and a sandbox may forbid it
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def all_reduce(comm: Any, tensor: Tensor) -> None:
    """Through rank 0, in 2(n - 1) messages: gloo's ring sends about 4n². Each addition rounds, as in a ring."""
    size = comm.get_world_size()
    if size <= 2 or tensor.nbytes > _SMALL_BYTES:
        comm.all_reduce(tensor)
        return
    parts = list(tensor.new_empty(size, *tensor.shape)) if comm.get_rank() == 0 else None
    comm.gather(tensor, parts, 0)
    for part in (parts or [])[1:]:
        tensor.add_(part)
    comm.broadcast(tensor, 0)
