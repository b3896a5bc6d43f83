"""Timing one request on one set of ranks."""

import random
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from gaudi_models.base.request import Request
from gaudi_models.base.traffic import Wave
from gaudi_models.engines.measures import Timed, Timing
from gaudi_models.engines.workers.crew import Call
from gaudi_models.engines.workers.jobs import Setup
from gaudi_models.suite.evidence import Judged, Speed
from gaudi_models.suite.gates.throughput.rounds import FEWEST_ROUNDS, RUNS_PER_ROUND, Round, phases_of
from gaudi_models.suite.results import Outcome, Status
from gaudi_models.suite.store.folder import machine_name


@dataclass(frozen=True)
class Work:
    timer: Callable[..., Timed]  # the job
    request: Any  # what it takes

    @property
    def judged(self) -> Judged:
        if isinstance(self.request, Wave):
            return Judged(len(self.request.calls), sum(call.max_new_tokens for call in self.request.calls))
        if not isinstance(self.request, Request):
            return Judged(rows=1, steps=1)
        return Judged(len(self.request.prompts), len(self.request.prompts) * self.request.max_new_tokens)

    @property
    def batch_size(self) -> int:
        return len(self.request.prompts) if isinstance(self.request, Request) else getattr(self.request, "at_once", 1)


class Clock:
    """It warms up when it is made, and keeps every round."""

    def __init__(self, work: Work, setup: Setup, call: Call) -> None:
        self._work, self._setup, self._call = work, setup, call
        self.taken: list[Round] = []
        self._time(1)
        warm = self._time(1)
        self.device, self.software = warm[0].device, warm[0].software
        self.machine = machine_name(self.device, self.software)
        self.peak_memory = max(rank.peak_memory for rank in warm)

    def round(self) -> Round:
        self.taken.append(self._time(RUNS_PER_ROUND, probes=True)[0].runs)
        return self.taken[-1]

    def rounds(self, seconds: float) -> Iterator[Round]:
        return (self.round() for _ in _turns(seconds))

    def rounds_beside(self, rival: "Clock", seconds: float) -> Iterator[tuple[Round, Round]]:
        """Chance decides who goes first in each pair, so that no rhythm of the machine favours one side."""
        for _ in _turns(seconds):
            runs: dict[Clock, list[Timing]] = {self: [], rival: []}
            for _ in range(RUNS_PER_ROUND):
                for clock in random.sample([self, rival], 2):
                    runs[clock] += clock._time(1)[0].runs
            self.taken.append(runs[self])
            yield runs[self], runs[rival]

    def with_evidence(self, outcome: Outcome, fingerprint: str, **more: Any) -> Outcome:
        """`more` are fields of `Speed`."""
        phases = [*phases_of(self.taken[0]), *(["probe"] if self.taken[0][0].probe else [])]
        seconds = {phase: [[getattr(run, phase) for run in runs] for runs in self.taken] for phase in phases}
        facts = self.machine, self.software, fingerprint, self._work.batch_size, seconds
        speed, judged = Speed(*facts, peak_memory=self.peak_memory, **more), self._work.judged
        if outcome.status not in (Status.PASS, Status.REGRESSION):
            reasons = ["the timing was inconclusive"] if outcome.status is Status.INCONCLUSIVE else []
            judged = Judged(rows_left=judged.rows, steps_left=judged.steps, reasons=reasons)
        return replace(outcome, evidence=replace(outcome.evidence, device=self.device, speed=speed, judged=judged))

    def _time(self, count: int, probes: bool = False) -> list[Timed]:
        return self._call(self._work.timer, self._setup, self._work.request, count, probes)


def _turns(seconds: float) -> Iterator[None]:
    deadline = time.monotonic() + seconds
    yield from [None] * FEWEST_ROUNDS
    while time.monotonic() < deadline:
        yield None
