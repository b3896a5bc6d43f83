"""Faults for engines other than ours. A rank enters one as `tests.engines.faults:NAME`."""

import contextlib
from types import SimpleNamespace
from unittest.mock import patch

from gaudi_models.engines import huggingface, protocol
from gaudi_models.engines.serving.engine import ServerEngine
from gaudi_models.engines.workers import timing
from tests.faults import wrapping

PREFILL_SECONDS, STEP_SECONDS = 0.05, 0.01


def logits_a_tenth_too_large():
    def observed_rows(original, forced, logits, *more):
        return original(forced, [1.1 * step for step in logits], *more)

    return wrapping(huggingface, "observed_rows", observed_rows)


@contextlib.contextmanager
def steady_clock(step_seconds=STEP_SECONDS):
    """Time passes only inside `generate`, so that no verdict depends on how busy the machine is."""
    clock, answers = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now), {}

    def generate(original, self, request):
        rows = answers[repr(request)] = answers.get(repr(request)) or original(self, request)
        clock.now += PREFILL_SECONDS + step_seconds * (max(len(row.token_ids) for row in rows) - 1)
        return rows

    with (
        patch.object(protocol, "time", clock),
        patch.object(timing, "machine_probe", lambda backend: lambda: 1.0),
        wrapping(huggingface.GenerateEngine, "generate", generate),
        wrapping(ServerEngine, "generate", generate),
    ):
        yield


def steps_a_fifth_slower():
    return steady_clock(1.2 * STEP_SECONDS)
