"""One run of the suite: its device, its pool and its references. pytest and `check` both drive this."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gaudi_models.checkpoint import Checkpoint
from gaudi_models.devices import require_devices
from gaudi_models.errors import DeviceError, GaudiModelsError, UnavailableError
from gaudi_models.generation.text import load_tokenizer
from gaudi_models.parallel.launch import threads_for
from gaudi_models.suite import jobs
from gaudi_models.suite.baseline import OutputBaseline
from gaudi_models.suite.case import Case
from gaudi_models.suite.gates import throughput
from gaudi_models.suite.gates.scores import ScoreBaseline, judge_scores
from gaudi_models.suite.outcome import Outcome, Status
from gaudi_models.suite.output_case import Call, OutputCase
from gaudi_models.suite.pool import RankCrash, RankError, RankPool
from gaudi_models.suite.references import References, record_command
from gaudi_models.suite.selection import EVAL_TASKS, EvalCase
from gaudi_models.suite.store import BaselineStore, machine_name
from gaudi_models.suite.subjects import Subject

_DEADLINES = {"tiny": 600, "small": 1200}  # seconds for one job
_LARGE_MODEL_DEADLINE = 3600


@dataclass(frozen=True)
class SuiteSettings:
    device: str
    scratch: Path  # where new baselines wait until the run is over
    baselines: Path | None = None  # None: compute every reference
    eval_data: str | None = None
    update_references: bool = False
    update_thresholds: bool = False
    deadline: float | None = None
    workloads: Sequence[str] = ()  # those that a computed reference needs; empty: all


class Suite:
    def __init__(self, settings: SuiteSettings) -> None:
        self.settings = settings
        self._store = BaselineStore(settings.baselines) if settings.baselines else None
        self.references = References(self._store, settings.scratch, settings.update_references, settings.workloads)
        self._pool: RankPool | None = None
        self._checkpoints: dict[Subject, Checkpoint | UnavailableError] = {}

    def check_outputs(self, case: Case, plant: str | None = None) -> Outcome:
        return self._guarded(case, lambda: self._check_outputs(case, plant))

    def check_throughput(self, case: Case, plant: str | None = None) -> Outcome:
        """Outputs come first: a wrong result is reported as such, and is never timed or recorded."""
        outputs = self.check_outputs(case, plant)
        return self._guarded(case, lambda: self._time(case, plant)) if outputs.status is Status.PASS else outputs

    def check_scores(self, each: EvalCase, plant: str | None = None) -> Outcome:
        return self._guarded(each.case, lambda: self._check_scores(each, plant))

    def checkpoint(self, subject: Subject) -> Checkpoint:
        """A download that failed is not tried again for each case."""
        if subject not in self._checkpoints:
            try:
                self._checkpoints[subject] = subject.checkpoint()
            except UnavailableError as error:
                self._checkpoints[subject] = error
        if isinstance(found := self._checkpoints[subject], UnavailableError):
            raise found
        return found

    def pool(self, size: int) -> RankPool:
        """One pool lives at a time, since its ranks hold the cards."""
        if not (self._pool and self._pool.size == size and self._pool.alive):
            self.close()
            threads = str(threads_for(size))
            self._pool = RankPool(size, {"OMP_NUM_THREADS": threads, "TORCHINDUCTOR_COMPILE_THREADS": threads})
        return self._pool

    def close(self) -> None:
        if self._pool:
            self._pool.close()
            self._pool = None

    def _guarded(self, case: Case, check: Callable[[], Outcome]) -> Outcome:
        try:
            require_devices(self.settings.device, case.world_size)
            return check()
        except DeviceError as error:
            return Outcome(Status.NOT_RUN, str(error))
        except RankError as error:
            return Outcome(Status.REGRESSION if isinstance(error, RankCrash) else Status.ERROR, str(error), error.logs)
        except GaudiModelsError as error:
            return Outcome(Status.UNAVAILABLE if isinstance(error, UnavailableError) else Status.ERROR, str(error))

    def _prepare(self, case: Case, plant: str | None) -> tuple[Checkpoint, jobs.Setup, Call]:
        checkpoint = self.checkpoint(case.subject)
        seconds = self.settings.deadline or _DEADLINES.get(case.subject.tier, _LARGE_MODEL_DEADLINE)

        def call(job: Callable[[Any], Any], argument: Any) -> list[Any]:
            return self.pool(case.world_size).call(job, argument, seconds, plant)

        return checkpoint, jobs.Setup(str(checkpoint.folder), case.options(self.settings.device), plant), call

    def _check_outputs(self, case: Case, plant: str | None) -> Outcome:
        self.references.require(OutputBaseline, case.subject)
        checkpoint, setup, call = self._prepare(case, plant)
        workloads = self.references.outputs(case.subject, checkpoint).workloads
        if case.workload in workloads:
            return OutputCase(case, checkpoint, setup, workloads[case.workload], call).run()
        if case.workload == "chat" and not load_tokenizer(checkpoint).chat_template:
            return Outcome(Status.NOT_RUN, "this checkpoint has no chat template")
        raise GaudiModelsError(f"the baseline has no {case.workload} workload; run: {record_command(case.subject)}")

    def _check_scores(self, each: EvalCase, plant: str | None) -> Outcome:
        case, data_folder = each.case, self.settings.eval_data
        self.references.require(ScoreBaseline, case.subject)
        checkpoint, setup, call = self._prepare(case, plant)
        stored = self.references.scores(case.subject, checkpoint, data_folder)
        answers = call(jobs.evaluate, (setup, list(EVAL_TASKS), each.rows, data_folder))[0]
        return judge_scores(stored, answers, case.dtype)

    def _time(self, case: Case, plant: str | None) -> Outcome:
        checkpoint, setup, call = self._prepare(case, plant)
        request = self.references.outputs(case.subject, checkpoint).workloads[case.workload][0].request()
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
                f"record one with: pytest --gate throughput --update-baselines {case.selector(self.settings.device)}"
            )
        return throughput.judge_throughput(known.cases[case.id], time_round)
