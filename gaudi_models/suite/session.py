"""One run of the suite: its device, its pool and its references. pytest and `check` both drive this."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gaudi_models.checkpoint import Checkpoint
from gaudi_models.devices import require_devices
from gaudi_models.engines.protocol import Setup
from gaudi_models.engines.registry import Declaration, declare
from gaudi_models.errors import DeviceError, GaudiModelsError, OptionError, UnavailableError
from gaudi_models.generation.text import load_tokenizer
from gaudi_models.options import RunOptions
from gaudi_models.suite import jobs
from gaudi_models.suite.baseline import OutputBaseline
from gaudi_models.suite.capacity import require_memory
from gaudi_models.suite.case import Case
from gaudi_models.suite.gates import throughput
from gaudi_models.suite.gates.counts import judge_traffic
from gaudi_models.suite.gates.scores import ScoreBaseline, judge_scores
from gaudi_models.suite.outcome import Outcome, Status
from gaudi_models.suite.output_case import Call, OutputCase
from gaudi_models.suite.pool import RankCrash, RankError, RankPool
from gaudi_models.suite.references import References, record_command
from gaudi_models.suite.selection import EVAL_TASKS, EvalCase
from gaudi_models.suite.store import BaselineStore, machine_name
from gaudi_models.suite.subjects import Subject
from gaudi_models.suite.target import Target

_DEADLINES = {"tiny": 600, "small": 1200}  # seconds for one job
_LARGE_MODEL_DEADLINE = 3600
_OUTPUTS_ONLY = Outcome(Status.NOT_RUN, "other engines are judged by the outputs gate alone")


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


def _outcome_of(check: Callable[[], Outcome], require_room: Callable[[], None]) -> Outcome:
    """Only a host that is too small excuses a case. A card that fails to open does not."""
    try:
        try:
            require_room()
        except DeviceError as error:
            return Outcome(Status.NOT_RUN, str(error))
        return check()
    except RankError as error:
        return Outcome(Status.REGRESSION if isinstance(error, RankCrash) else Status.ERROR, str(error), error.logs)
    except GaudiModelsError as error:
        return Outcome(Status.UNAVAILABLE if isinstance(error, UnavailableError) else Status.ERROR, str(error))


class Suite:
    def __init__(self, settings: SuiteSettings) -> None:
        self.settings = settings
        self._store = BaselineStore(settings.baselines) if settings.baselines else None
        self.references = References(self._store, settings.scratch, settings.update_references, settings.workloads)
        self._pool: RankPool | None = None
        self._declarer: RankPool | None = None
        self._checkpoints: dict[tuple[Subject, bool], Checkpoint | UnavailableError] = {}

    def check_outputs(self, case: Case, plant: str | None = None) -> Outcome:
        return self._guarded(case, lambda: self._check_outputs(case, plant))

    def check_throughput(self, case: Case, plant: str | None = None) -> Outcome:
        """Outputs come first: a wrong result is reported as such, and is never timed or recorded."""
        if not self.settings.target.native:
            return _OUTPUTS_ONLY
        outputs = self.check_outputs(case, plant)
        return self._guarded(case, lambda: self._time(case, plant)) if outputs.status is Status.PASS else outputs

    def check_scores(self, each: EvalCase, plant: str | None = None) -> Outcome:
        if not self.settings.target.native:
            return _OUTPUTS_ONLY
        return self._guarded(each.case, lambda: self._check_scores(each, plant))

    def check_contract(self, options: RunOptions, ranks: int, test: str, parameters: str) -> Outcome:
        """Runs `test`, named as `module:function`, in the ranks. `parameters` is a JSON object."""

        def check() -> Outcome:
            pool, seconds = self.pool(ranks, options.device, options.hpu_mode), self.settings.deadline
            replies = pool.call(jobs.run_contract, (options, test, parameters), seconds or _DEADLINES["tiny"])
            device, failure = max(replies, key=lambda reply: reply[1])
            if failure:
                return Outcome(Status.REGRESSION, f"the contract does not hold on {device}", failure)
            return Outcome(Status.PASS, f"holds on {device}")

        return _outcome_of(check, lambda: require_devices(options.device, ranks))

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

    def declaration(self, case: Case) -> Declaration:
        """Asked in the engine's own environment, and with no card taken."""
        target = self.settings.target
        if target.native:
            return Declaration()
        setup = Setup(str(self.checkpoint(case.subject).folder), target.options(case), case.world_size, target.engine)
        if not target.engine.python:
            return declare(setup)
        if not (self._declarer and self._declarer.alive):
            self._declarer = RankPool(1, python=target.engine.python)
        try:
            return self._declarer.call(declare, setup, _DEADLINES["tiny"])[0]
        except RankError as error:
            cause = error.logs.splitlines()[-1]
            raise OptionError(f"--engine-python {target.engine.python} cannot run gaudi-models: {cause}") from error

    def _guarded(self, case: Case, check: Callable[[], Outcome]) -> Outcome:
        def require_room() -> None:
            options = self.settings.target.options(case)
            require_devices(options.device, case.world_size)
            if case.subject.tier in ("full", "custom") and not self.settings.target.engine.server:
                with contextlib.suppress(UnavailableError):  # the check reports that, or a missing baseline first
                    config = self.checkpoint(case.subject, weights=False).config
                    require_memory(case.subject.name, config, options, case.world_size)

        return _outcome_of(check, require_room)

    def prepare(self, case: Case, plant: str | None) -> tuple[Checkpoint, jobs.Setup, Call]:
        checkpoint, options = self.checkpoint(case.subject), self.settings.target.options(case)
        seconds = self.settings.deadline or _DEADLINES.get(case.subject.tier, _LARGE_MODEL_DEADLINE)

        def call(job: Callable[[Any], Any], argument: Any) -> list[Any]:
            return self.pool(case.world_size, options.device, case.hpu_mode).call(job, argument, seconds, plant)

        setup = jobs.Setup(str(checkpoint.folder), options, case.world_size, self.settings.target.engine, plant)
        return checkpoint, setup, call

    def _check_outputs(self, case: Case, plant: str | None) -> Outcome:
        self.references.require(OutputBaseline, case.subject)
        checkpoint, setup, call = self.prepare(case, plant)
        engine = self.declaration(case)
        if engine.cannot or (case.workload == "chat" and not engine.can_sample):
            return Outcome(Status.NOT_RUN, f"{setup.engine.name}: {engine.cannot or 'it does not sample'}")
        workloads = self.references.outputs(case.subject, checkpoint).workloads
        if case.workload in workloads:
            return OutputCase(checkpoint, setup, workloads[case.workload], call, engine).run()
        if case.workload == "chat" and not load_tokenizer(checkpoint).chat_template:
            return Outcome(Status.NOT_RUN, "this checkpoint has no chat template")
        raise GaudiModelsError(f"the baseline has no {case.workload} workload; run: {record_command(case.subject)}")

    def _check_scores(self, each: EvalCase, plant: str | None) -> Outcome:
        case, data_folder = each.case, self.settings.eval_data
        self.references.require(ScoreBaseline, case.subject)
        checkpoint, setup, call = self.prepare(case, plant)
        stored = self.references.scores(case.subject, checkpoint, data_folder)
        device, answers = call(jobs.evaluate, (setup, list(EVAL_TASKS), each.rows, data_folder))[0]
        outcome = judge_scores(stored, answers, setup.options.precision)
        return replace(outcome, summary=f"{outcome.summary}, on {device}")

    def _time(self, case: Case, plant: str | None) -> Outcome:
        checkpoint, setup, call = self.prepare(case, plant)
        request = self.references.outputs(case.subject, checkpoint).workloads[case.workload][0].request()
        if case.emulated_card:
            if not case.fast_path:
                raise GaudiModelsError("the emulator counts launches for cases with graphs or compile only")
            traffic = call(jobs.count_traffic, (setup, request))[0]
            return judge_traffic(traffic, setup.options, checkpoint.config.num_layers)
        machine = call(jobs.time_runs, (setup, request, 0))[0]
        name, fingerprint = machine_name(machine.device, machine.software), checkpoint.fingerprint()

        def time_round() -> throughput.Round:
            return call(jobs.time_runs, (setup, request, throughput.RUNS_PER_ROUND))[0].runs

        empty = throughput.ThroughputBaseline(machine.device, machine.software, {})
        if self.settings.update_thresholds:
            recorded, outcome = throughput.record_thresholds(fingerprint, time_round)
            if outcome.status is Status.PASS:
                fresh = BaselineStore(self.settings.scratch)
                so_far = fresh.read(throughput.ThroughputBaseline, name) or empty
                fresh.write(name, replace(so_far, cases=so_far.cases | {case.id: recorded}))
            return outcome
        known = (self._store and self._store.read(throughput.ThroughputBaseline, name)) or empty
        if case.id not in known.cases or known.cases[case.id].fingerprint != fingerprint:
            versions = ", ".join(f"{package} {version}" for package, version in machine.software.items())
            raise GaudiModelsError(
                f"no throughput threshold for this case on {machine.device} with {versions}; on a quiet machine, "
                f"record one with: pytest --gate throughput --update-baselines {self.settings.target.selector(case)}"
                + (" (or all of them: make hpu_thresholds), and commit it" if setup.options.on_gaudi else "")
            )
        outcome = throughput.judge_throughput(known.cases[case.id], time_round)
        return replace(outcome, summary=f"{outcome.summary}, on {machine.device}")
