"""One traced run, from loading to the file. Every rank takes part, and rank 0 speaks for all."""

import json
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gaudi_models.base.options import EMULATED_TIMINGS
from gaudi_models.base.records import from_plain, to_plain
from gaudi_models.base.request import Request
from gaudi_models.devices.software import main_versions
from gaudi_models.engines.native.engine import NativeEngine
from gaudi_models.runtime.backends.base import Backend
from gaudi_models.runtime.parallel.group import RankGroup
from gaudi_models.triage.hooks import watchable
from gaudi_models.triage.trace import text
from gaudi_models.triage.trace.flags import first_not_finite
from gaudi_models.triage.trace.measures import describe
from gaudi_models.triage.trace.passes import trace_passes
from gaudi_models.triage.trace.record import Costs, RankTrace, Trace, write_trace


class Tracer:
    def __init__(self, all_ranks: bool) -> None:
        """`all_ranks` prints the other ranks' traces too, and not only their last lines."""
        self._all_ranks, self._speaks = all_ranks, True
        self._weights: list[Any] = []
        self._load_seconds = 0.0

    def begin(self, backend: Backend, group: RankGroup) -> Callable[[str, Tensor], None]:
        """Names the devices, and returns what the loader calls for each weight."""
        self._speaks = group.rank == 0
        own = f"{backend.describe()}, {backend.device}, {backend.memory().total / 2**30:.0f} GB"
        devices = _from_every_rank(own, backend, group)
        self._say("Devices", *(f"  rank {rank}: {device}" for rank, device in enumerate(devices)))
        self._say("\nWeights" + (", as rank 0 holds them" if group.size > 1 else ""))
        resumed = time.perf_counter()

        def see(name: str, weight: Tensor) -> None:
            nonlocal resumed
            self._load_seconds += time.perf_counter() - resumed
            self._weights.append(describe(name, weight))
            self._say(text.weight_line(self._weights[-1]))
            resumed = time.perf_counter()

        return see

    def run(self, loaded: NativeEngine, request: Request, model_name: str, path: Path) -> bool:
        """Whether every value on every rank was finite."""
        options, request = loaded.backend.options, replace(request, search=None)  # a pass is then a step
        engine = NativeEngine(loaded.checkpoint, replace(watchable(options), input_embeds=False), loaded.model)
        backend, generator = engine.backend, engine.generator
        generator.generate(request)  # a first run pays for setting libraries up
        timed, memory = generator.generate(request), backend.memory()
        decode = timed.decode_seconds / (timed.steps - 1) if timed.steps > 1 else None
        costs = Costs(self._load_seconds, timed.first_token_seconds, decode, memory.allocated, memory.peak)
        passes = trace_passes(generator, request, lambda each: self._say(*text.pass_lines(each, options.dtype)))

        own = to_plain(RankTrace(backend.describe(), self._weights, passes, costs))
        ranks = from_plain(list[RankTrace], _from_every_rank(own, backend, engine.group))
        for number, rank in enumerate(ranks[1:] if self._all_ranks else [], 1):
            self._say(f"\nRank {number}", *text.rank_lines(rank, options.dtype))
        for number, rank in enumerate(ranks):
            self._say(f"\nRank {number}: {text.closing_line(rank, options.dtype)}", f"  {text.costs_line(rank.costs)}")
        if backend.emulated:
            self._say(EMULATED_TIMINGS)
        if self._speaks:
            settings = {name: str(value) for name, value in asdict(options).items()}
            software = main_versions() | backend.software()
            write_trace(
                path, Trace(model_name, engine.checkpoint.fingerprint(), options.dtype, settings, software, ranks)
            )
            self._say(f"\nSaved as {path}")
        return not any(map(first_not_finite, ranks))

    def _say(self, *lines: str) -> None:
        if self._speaks:
            print(*lines, sep="\n", flush=True)


def _from_every_rank(value: Any, backend: Backend, group: RankGroup) -> list[Any]:
    """As JSON in a tensor: torch's own way to gather objects is pickle."""
    if group.size == 1:
        return [value]
    data = list(json.dumps(value).encode())
    sizes = group.concatenate(backend.upload([len(data)]), [1] * group.size).tolist()
    parts = torch.split(group.concatenate(backend.upload(data), sizes).cpu(), sizes)
    return [json.loads(bytes(part.tolist())) for part in parts]
