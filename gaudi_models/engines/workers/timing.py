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


def time_runs(setup: Setup, request: Request, count: int, probes: bool) -> Timed:
    engine = loaded.warm_engine(setup)

    def run() -> Timing:
        if (pace := engine.time(request)).steps < 2:
            raise CannotError(ONE_TOKEN)
        return Timing(pace.first_token, pace.later_tokens / (pace.steps - 1))

    backend = engine.backend if isinstance(engine.backend, Backend) else _host()
    return Timed(engine.describe(), software_of(engine, setup), *repeated(run, count, probes, backend))


def time_load(setup: Setup, wave: Wave, count: int, probes: bool) -> Timed:
    engine = loaded.warm_engine(setup)
    measured = repeated(lambda: time_wave(engine, wave), count, probes, _host())
    return Timed(engine.describe(), software_of(engine, setup), *measured)


def repeated(run: Callable[[], Timing], count: int, probes: bool, backend: Backend) -> tuple[list[Timing], int]:
    """Also returns the peak of the device's memory, which includes any probe's."""
    probe = machine_probe(backend) if probes else lambda: 0.0
    backend.reset_peak_memory()
    runs = [replace(run(), probe=probe()) for _ in range(count)]
    return runs, backend.memory().peak if backend.has_own_memory else 0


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
