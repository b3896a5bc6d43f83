"""Ranks whose timings do not depend on how busy the machine is."""

import contextlib
import itertools
from unittest.mock import patch

import torch

from gaudi_models.engines.native.engine import NativeEngine
from gaudi_models.engines.protocol import Pace
from gaudi_models.engines.workers import timing

_JOBS = itertools.count()


@contextlib.contextmanager
def steady(step_seconds=0.01, held_bytes=0):
    def time(self, request):
        torch.empty(held_bytes, dtype=torch.uint8, device=self.backend.device)
        return Pace(0.1, step_seconds * (request.max_new_tokens - 1), request.max_new_tokens)

    with patch.object(NativeEngine, "time", time), patch.object(timing, "machine_probe", lambda backend: lambda: 1.0):
        yield


def slower():
    return steady(step_seconds=0.011)


def fuller():
    return steady(held_bytes=2**24)


def noisy():
    return steady(step_seconds=0.01 * 2 ** (next(_JOBS) % 5))
