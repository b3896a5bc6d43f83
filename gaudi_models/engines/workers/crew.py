"""The rank pools of one run, as the gates use them."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, TypeVar

from gaudi_models.base.options import RunOptions
from gaudi_models.engines.protocol import EngineChoice, Setup
from gaudi_models.engines.registry import Capabilities, abilities_of, declare, identity_of
from gaudi_models.engines.workers import jobs
from gaudi_models.engines.workers.pool import RankError, RankPool
from gaudi_models.errors import OptionError
from gaudi_models.inputs.checkpoint import Checkpoint

# Runs a job with its arguments on every rank, and returns each rank's result.
Call = Callable[..., list[Any]]

Answer = TypeVar("Answer")

SHORT_DEADLINE = 600  # seconds for one job


@dataclass(frozen=True)
class Workers:
    """A copy made by `dataclasses.replace` shares the pools."""

    engine: EngineChoice
    deadline: float | None = None  # It takes the place of each job's usual one.
    fault: str | None = None  # See `RankPool.call`.
    reports: str = "reports"  # See `Setup.reports`.
    _pools: dict[str, RankPool] = field(default_factory=dict)  # by purpose

    def pool(self, size: int, device: str = "cpu", hpu_mode: str = "") -> RankPool:
        """One pool runs jobs at a time, since its ranks hold the cards."""
        return self._open("jobs", size, device, hpu_mode)

    def beside(self, engine: EngineChoice) -> "closing[Workers]":
        """Returns workers with pools of their own, and no fault."""
        return closing(Workers(engine, self.deadline, reports=self.reports))

    def setup(self, checkpoint: Checkpoint, options: RunOptions, world_size: int) -> jobs.Setup:
        return jobs.Setup(
            str(checkpoint.folder), options, world_size, self.engine, checkpoint.trusts_code, self.reports, self.fault
        )

    def caller(self, options: RunOptions, world_size: int, usual_seconds: float = SHORT_DEADLINE) -> Call:
        def call(job: Callable[..., Any], *arguments: Any) -> list[Any]:
            pool = self.pool(world_size, options.device, options.hpu_mode)
            return pool.call(job, *arguments, seconds=self.deadline or usual_seconds, fault=self.fault)

        return call

    def abilities(self) -> Capabilities:
        """Returns what the engine can do in any case."""
        return self._ask(abilities_of, self.engine)

    def capabilities(self, setup: Setup) -> Capabilities:
        return self._ask(declare, setup)

    def identity(self) -> str:
        return self._ask(identity_of, self.engine)

    def _ask(self, job: Callable[[Any], Answer], argument: Any) -> Answer:
        """The engine is asked in its own environment, and with no card taken."""
        if not self.engine.python:
            return job(argument)
        try:
            return self._open("asking", 1, "cpu", "").call(job, argument, seconds=SHORT_DEADLINE)[0]
        except RankError as error:
            cause = error.logs.splitlines()[-1]
            raise OptionError(f"--engine-python {self.engine.python} cannot run gaudi-models: {cause}") from error

    def close(self) -> None:
        while self._pools:
            self._pools.popitem()[1].close()

    def _open(self, purpose: str, size: int, device: str, hpu_mode: str) -> RankPool:
        pool = self._pools.get(purpose)
        if not (pool and pool.alive and (pool.cards, pool.device, pool.hpu_mode) == (size, device, hpu_mode)):
            if pool:
                self._pools.pop(purpose).close()
            ranks, cards = (1, size) if self.engine.launch else (size, 0)  # A server starts its own ranks.
            pool = self._pools[purpose] = RankPool(ranks, device, hpu_mode, self.engine.python, cards, self.engine.tree)
        return pool
