"""What the ranks do for the throughput gate: time a request, or on the emulator count what it asks of the card."""

import functools
import operator
import time
from collections.abc import Callable
from dataclasses import astuple, replace

import torch

from gaudi_models.base.options import RunOptions
from gaudi_models.base.request import Request
from gaudi_models.base.traffic import Wave
from gaudi_models.engines.measures import Timed, Timing, Traffic
from gaudi_models.engines.protocol import CannotError
from gaudi_models.engines.serving.load import ONE_TOKEN, time_wave
from gaudi_models.engines.workers.jobs import Setup, loaded, software_of
from gaudi_models.runtime.backends.base import Backend
from gaudi_models.runtime.opening import open_backend


def time_runs(setup: Setup, request: Request, count: int) -> Timed:
    engine = loaded.warm_engine(setup)
    probe = machine_probe(engine.backend if isinstance(engine.backend, Backend) else _host())
    runs = []
    for _ in range(count + 1):
        if (pace := engine.time(request)).steps < 2:
            raise CannotError(ONE_TOKEN)
        runs.append(Timing(pace.first_token, pace.later_tokens / (pace.steps - 1), probe()))
    return Timed(engine.describe(), software_of(engine, setup), runs[1:])  # the first run warms up


def time_load(setup: Setup, wave: Wave, count: int) -> Timed:
    engine, probe = loaded.warm_engine(setup), machine_probe(_host())
    runs = [replace(time_wave(engine, wave), probe=probe()) for _ in range(count + 1)]
    return Timed(engine.describe(), software_of(engine, setup), runs[1:])  # the first run warms up


def count_traffic(setup: Setup, request: Request) -> Traffic:
    """On the emulated card alone."""
    from gaudi_models.runtime.emulator.card import CARD

    engine, before = loaded.warm_engine(setup), replace(CARD.tally)
    steps = engine.time(request).steps
    return Traffic(engine.describe(), steps, *map(operator.sub, astuple(CARD.tally), astuple(before)))


@functools.cache
def _host() -> Backend:
    """An engine that holds its cards itself leaves only the host to probe."""
    return open_backend(RunOptions())


@functools.lru_cache(maxsize=1)
def machine_probe(backend: Backend) -> Callable[[], float]:
    """Times plain torch at the two things a model does: streaming weights, and multiplying matrices."""
    weights = [torch.full((2048, 2048), 1 / 2048, device=backend.device) for _ in range(16)]
    inputs = [torch.ones(rows, 2048, device=backend.device) for rows in (1, 1, 1, 1, 64)]

    def probe() -> float:
        backend.synchronize()
        started = time.perf_counter()
        for x in inputs:
            for weight in weights:
                x = x @ weight
            backend.flush()
        backend.synchronize()
        return time.perf_counter() - started

    return probe
