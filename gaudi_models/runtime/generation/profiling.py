"""Some steps of generation, as a trace that Perfetto, Chrome and TensorBoard open."""

import contextlib
import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity

from gaudi_models.base.files import replacing
from gaudi_models.runtime.generation.generator import Generator
from gaudi_models.runtime.generation.measure import TextJob, batch_requests


@dataclass(frozen=True)
class ProfilePlan:
    skipped: int
    recorded: int
    whole_sequences: bool  # whether a step is a batch's whole generation, and not one token
    shapes: bool


class _Enough(Exception):
    pass


def profile(generator: Generator, tokenizer: Any, job: TextJob, plan: ProfilePlan, path: Path) -> None:
    """Generates until the steps are in. This is a run of its own, so the profiler slows no timed one."""
    backend, done = generator.backend, itertools.count(1)
    device = None if backend.emulated else getattr(ProfilerActivity, backend.device.type.upper(), None)
    profiler = torch.profiler.profile(
        activities={ProfilerActivity.CPU, device or ProfilerActivity.CPU},
        schedule=lambda step: _action(step, plan),
        on_trace_ready=lambda finished: _export(finished, path),
        record_shapes=plan.shapes,
    )

    def end_step() -> None:
        backend.synchronize()
        profiler.step()
        if next(done) == plan.skipped + plan.recorded:
            raise _Enough

    def after_a_token(logits: Tensor, tokens: Tensor) -> Tensor:
        if not plan.whole_sequences:
            end_step()
        return tokens

    with profiler, contextlib.suppress(_Enough):
        for turn in itertools.count():
            for request, _ in batch_requests(tokenizer, job, turn):
                generator.generate(request, after_a_token)
                if plan.whole_sequences:
                    end_step()


def _export(profiler: torch.profiler.profile, path: Path) -> None:
    assert profiler.profiler
    with replacing(path) as partial:
        # Habana's plugin wraps this inner method, and takes none of the other arguments that torch 2.13 passes it.
        profiler.profiler.export_chrome_trace(str(partial))


def _action(step: int, plan: ProfilePlan) -> torch.profiler.ProfilerAction:
    actions, last = torch.profiler.ProfilerAction, plan.skipped + plan.recorded - 1
    if step < plan.skipped:
        return actions.WARMUP
    return actions.RECORD if step < last else actions.RECORD_AND_SAVE if step == last else actions.NONE
