"""What the ranks do for the throughput gate: time a request, or on the emulator count what it asks of the card."""

import functools
import operator
import time
from collections.abc import Callable
from dataclasses import astuple, replace

import torch

from gaudi_models.base.request import Request
from gaudi_models.engines.measures import Timed, Timing, Traffic
from gaudi_models.engines.workers.jobs import Setup, loaded, ours
from gaudi_models.runtime.backends.base import Backend


def time_runs(setup: Setup, request: Request, count: int) -> Timed:
    engine = ours(loaded.warm_engine(setup))
    probe = machine_probe(engine.backend)
    runs = []
    for _ in range(count + 1):
        generation = engine.generator.generate(request)
        runs.append(Timing(generation.first_token_seconds, generation.decode_seconds / (generation.steps - 1), probe()))
    return Timed(engine.backend.describe(), engine.backend.software(), runs[1:])  # the first run warms up


def count_traffic(setup: Setup, request: Request) -> Traffic:
    """On the emulated card alone."""
    from gaudi_models.runtime.emulator.card import CARD

    engine, before = ours(loaded.warm_engine(setup)), replace(CARD.tally)
    steps = engine.generator.generate(request).steps
    return Traffic(engine.backend.describe(), steps, *map(operator.sub, astuple(CARD.tally), astuple(before)))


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
