"""What every gate needs of a run: its checkpoints, its references, and ranks that run the engine."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gaudi_models.checkpoint import Checkpoint
from gaudi_models.devices import SmallHostError, require_devices
from gaudi_models.engines.protocol import Setup
from gaudi_models.engines.registry import Declaration, declare
from gaudi_models.errors import GaudiModelsError, OptionError, UnavailableError
from gaudi_models.model_folder import ModelFolder
from gaudi_models.options import RunOptions
from gaudi_models.suite import jobs
from gaudi_models.suite.capacity import require_memory
from gaudi_models.suite.case import Case, Rig
from gaudi_models.suite.expectations import Expectations
from gaudi_models.suite.outcome import NotRun, Outcome, Status
from gaudi_models.suite.output_case import Call
from gaudi_models.suite.pool import RankCrash, RankError, RankPool
from gaudi_models.suite.references import References
from gaudi_models.suite.store import BaselineStore
from gaudi_models.suite.subjects import Subject
from gaudi_models.suite.target import Target

_DEADLINES = {"tiny": 600, "small": 1200}  # seconds for one job
_LARGE_MODEL_DEADLINE = 3600


@dataclass(frozen=True)
class SuiteSettings:
    target: Target
    scratch: Path  # where new baselines wait until the run is over
    baselines: Path | None = None  # None: compute every reference
    eval_data: str | None = None
    update_references: bool = False
    update_thresholds: bool = False
    deadline: float | None = None
    workloads: Sequence[str] = ()  # those that a computed reference needs; empty: all
    plant: str | None = None  # a fault for every case; see `RankPool.call`
    computes_missing: bool = False  # whether a reference that is not stored is computed, whatever the tier


def outcome_of(check: Callable[[], Outcome], require_room: Callable[[], None]) -> Outcome:
    """Only a host that is too small excuses a case. A card that fails to open, or to be counted, does not."""
    try:
        try:
            require_room()
        except SmallHostError as error:
            return Outcome(Status.NOT_RUN, str(error))
        return check()
    except NotRun as error:
        return Outcome(Status.NOT_RUN, str(error))
    except RankCrash as error:
        return error.outcome
    except RankError as error:
        return Outcome(Status.ERROR, str(error), error.logs)
    except GaudiModelsError as error:
        return Outcome(Status.UNAVAILABLE if isinstance(error, UnavailableError) else Status.ERROR, str(error))


class Harness:
    def __init__(self, settings: SuiteSettings) -> None:
        self.settings = settings
        self.store = BaselineStore(settings.baselines) if settings.baselines else None
        self.references = References(
            self.store, settings.scratch, settings.update_references, settings.workloads, settings.computes_missing
        )
        self.expectations = Expectations(self.references, settings.scratch, self.checkpoint, self._name_the_card)
        self._pool: RankPool | None = None
        self._declarer: RankPool | None = None
        self._checkpoints: dict[tuple[Subject, bool], Checkpoint | UnavailableError] = {}

    def rig(self, case: Case) -> Rig:
        return self.settings.target.rig(case)

    def checkpoint(self, subject: Subject, weights: bool = True) -> Checkpoint:
        """A download that failed is not tried again for each case."""
        if (subject, weights) not in self._checkpoints:
            try:
                self._checkpoints[subject, weights] = subject.checkpoint(weights)
            except UnavailableError as error:
                self._checkpoints[subject, weights] = error
        if isinstance(found := self._checkpoints[subject, weights], UnavailableError):
            raise found
        return found

    def pool(self, size: int, device: str = "cpu", hpu_mode: str = "") -> RankPool:
        """One pool lives at a time, since its ranks hold the cards."""
        pool = self._pool
        if not (pool and pool.alive and (pool.size, pool.device, pool.hpu_mode) == (size, device, hpu_mode)):
            if pool:
                pool.close()
            pool = self._pool = RankPool(size, device, hpu_mode, self.settings.target.engine.python)
        return pool

    def close(self) -> None:
        for pool in filter(None, (self._pool, self._declarer)):
            pool.close()
        self._pool = self._declarer = None

    def declaration(self, rig: Rig, searches: bool = False) -> Declaration:
        """Asked in the engine's own environment, and with no card taken."""
        target = self.settings.target
        if searches and (rig.options.quantizes or not target.native):
            return Declaration("searches and penalties are judged for this package's engine alone, and without FP8")
        if rig.options.quantizes and self.checkpoint(rig.subject).gptq:
            return Declaration("this checkpoint is quantised with GPTQ, and FP8 needs the original")
        if target.native:
            return Declaration()
        if rig.options.quantizes:
            return Declaration("FP8 is judged at the points where this package rounds, so for its own engine alone")
        options = rig.options
        if options.adapter or options.input_embeds or max(options.batch_split, options.decode_batch_split) > 1:
            return Declaration("adapters, embeddings and a split batch are driven for this package's engine alone")
        setup = Setup(str(self.checkpoint(rig.subject).folder), rig.options, rig.world_size, target.engine)
        if not target.engine.python:
            return declare(setup)
        if not (self._declarer and self._declarer.alive):
            self._declarer = RankPool(1, python=target.engine.python)
        try:
            return self._declarer.call(declare, setup, _DEADLINES["tiny"])[0]
        except RankError as error:
            cause = error.logs.splitlines()[-1]
            raise OptionError(f"--engine-python {target.engine.python} cannot run gaudi-models: {cause}") from error

    def require_served(self, rig: Rig, searches: bool, samples: bool) -> Declaration:
        engine = self.declaration(rig, searches)
        if engine.cannot or (samples and not engine.can_sample):
            raise NotRun(f"{self.settings.target.engine.name}: {engine.cannot or 'it does not sample'}")
        return engine

    def guarded(self, rig: Rig, check: Callable[[], Outcome]) -> Outcome:
        """What `check` returns, or what kept it from returning."""

        def require_room() -> None:
            require_devices(rig.options.device, rig.world_size)
            large = rig.subject.tier in ("full", "custom") and not rig.subject.segments
            if large and not self.settings.target.engine.server:
                with contextlib.suppress(UnavailableError):  # the check reports that, or a missing baseline first
                    require_memory(
                        rig.subject.name, self.checkpoint(rig.subject, weights=False), rig.options, rig.world_size
                    )

        return outcome_of(lambda: self.references.confirmed(check), require_room)

    def prepare(self, rig: Rig, plant: str | None = None) -> tuple[Checkpoint, jobs.Setup, Call]:
        checkpoint = self.checkpoint(rig.subject)
        return checkpoint, *self.in_ranks(self.expectations.with_files(rig), checkpoint, plant)

    def in_ranks(self, rig: Rig, files: ModelFolder, plant: str | None) -> tuple[jobs.Setup, Call]:
        options = rig.options
        plant = plant or self.settings.plant
        seconds = self.settings.deadline or _DEADLINES.get(rig.subject.tier, _LARGE_MODEL_DEADLINE)

        def call(job: Callable[[Any], Any], argument: Any) -> list[Any]:
            return self.pool(rig.world_size, options.device, options.hpu_mode).call(job, argument, seconds, plant)

        return jobs.Setup(str(files.folder), options, rig.world_size, self.settings.target.engine, plant), call

    def call_on_card(self, options: RunOptions, ranks: int, job: Callable[[Any], Any], argument: Any) -> list[Any]:
        """For a job that needs no checkpoint."""
        seconds = self.settings.deadline or _DEADLINES["tiny"]
        return self.pool(ranks, options.device, options.hpu_mode).call(job, argument, seconds)

    def _name_the_card(self, rig: Rig) -> str:
        options = self.settings.target.bare_options(rig.options.hpu_mode)
        return self.call_on_card(options, rig.world_size, jobs.name_the_card, options)[0]
