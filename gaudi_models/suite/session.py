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
from gaudi_models.extras import require_extra
from gaudi_models.generation.text import load_tokenizer
from gaudi_models.model_folder import ModelFolder
from gaudi_models.options import RunOptions
from gaudi_models.suite import jobs
from gaudi_models.suite.baseline import OutputBaseline
from gaudi_models.suite.capacity import require_memory
from gaudi_models.suite.case import Case, Rig
from gaudi_models.suite.cost_case import CostCase
from gaudi_models.suite.expectations import Expectations, needs_variant
from gaudi_models.suite.gates.scores import ScoreBaseline, judge_scores
from gaudi_models.suite.outcome import NotRun, Outcome, Status
from gaudi_models.suite.output_case import Call, OutputCase
from gaudi_models.suite.pool import RankCrash, RankError, RankPool
from gaudi_models.suite.references import References, record_command
from gaudi_models.suite.selection import COST_ROWS, COST_WINDOWS, EVAL_TASKS, EvalCase
from gaudi_models.suite.store import BaselineStore
from gaudi_models.suite.subjects import UNQUANTIZED, Subject
from gaudi_models.suite.target import Target
from gaudi_models.suite.throughput_case import ThroughputCase
from gaudi_models.suite.trials import trials_of
from gaudi_models.suite.workloads import FINETUNE, SEARCHES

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
    plant: str | None = None  # a fault for every case; see `RankPool.call`
    computes_missing: bool = False  # whether a reference that is not stored is computed, whatever the tier


def _outcome_of(check: Callable[[], Outcome], require_room: Callable[[], None]) -> Outcome:
    """Only a host that is too small excuses a case. A card that fails to open does not."""
    try:
        try:
            require_room()
        except DeviceError as error:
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


class Suite:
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

    def check_outputs(self, case: Case, plant: str | None = None) -> Outcome:
        return self.check_rig(self.rig(case), case.workload, plant)

    def check_rig(self, rig: Rig, workload: str, plant: str | None = None) -> Outcome:
        return self.guarded(rig, lambda: self._check_outputs(rig, workload, plant))

    def check_training(self, case: Case, plant: str | None = None) -> Outcome:
        from gaudi_models.suite.training_case import run_training_case

        def check() -> Outcome:
            checkpoint, setup, call = self.prepare(self.rig(case), plant)
            if checkpoint.gptq:
                return Outcome(Status.NOT_RUN, "a quantised model is not trained")
            stored = self.references.training(case.subject, checkpoint) if case.workload == FINETUNE else None
            return run_training_case(case, setup, call, stored)

        return self.guarded(self.rig(case), check) if self.settings.target.native else _OUTPUTS_ONLY

    def check_segmentation(self, case: Case, plant: str | None = None) -> Outcome:
        def check() -> Outcome:
            require_extra("segment", "CLIPSeg")
            from gaudi_models.suite.segmentation_case import run_segmentation_case, scene_from

            setup, call = self._in_ranks(self.rig(case), case.subject.files(), plant)
            return run_segmentation_case(setup, scene_from(self.settings.eval_data), call)

        return self.guarded(self.rig(case), check) if self.settings.target.native else _OUTPUTS_ONLY

    def check(self, case: Case, plant: str | None = None) -> Outcome:
        """By the case's own gate."""
        checks = {
            "outputs": self.check_outputs,
            "training": self.check_training,
            "segmentation": self.check_segmentation,
        }
        return checks[case.gate](case, plant)

    def check_throughput(self, case: Case, plant: str | None = None) -> Outcome:
        """Outputs come first: a wrong result is reported as such, and is never timed or recorded."""
        if not self.settings.target.native:
            return _OUTPUTS_ONLY
        outputs = self.check(case, plant)
        if outputs.status is not Status.PASS:
            return outputs
        return self.guarded(self.rig(case), lambda: self._time(case, plant))

    def check_scores(self, each: EvalCase, plant: str | None = None) -> Outcome:
        if not self.settings.target.native:
            return _OUTPUTS_ONLY
        rig = self.rig(each.case)
        return self.guarded(rig, lambda: self.score(rig, each.rows, plant))

    def check_cost(self, case: Case, plant: str | None = None) -> Outcome:
        if not self.settings.target.native:
            return _OUTPUTS_ONLY
        if not (original := case.subject if case.fp8 else UNQUANTIZED.get(case.subject)):
            return Outcome(Status.NOT_RUN, "its unquantised original is not known; use `gaudi-models signoff`")
        fresh = BaselineStore(self.settings.scratch) if self.settings.update_thresholds else None
        missing = f"record it with: pytest --gate cost --update-baselines {self.settings.target.selector(case)}"
        return CostCase(self.rig(case), original, COST_WINDOWS, COST_ROWS).run(self, fresh, missing, plant)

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

        return _outcome_of(check, require_room)

    def prepare(self, rig: Rig, plant: str | None = None) -> tuple[Checkpoint, jobs.Setup, Call]:
        checkpoint = self.checkpoint(rig.subject)
        return checkpoint, *self._in_ranks(self.expectations.measured(rig), checkpoint, plant)

    def _in_ranks(self, rig: Rig, files: ModelFolder, plant: str | None) -> tuple[jobs.Setup, Call]:
        options = rig.options
        plant = plant or self.settings.plant
        seconds = self.settings.deadline or _DEADLINES.get(rig.subject.tier, _LARGE_MODEL_DEADLINE)

        def call(job: Callable[[Any], Any], argument: Any) -> list[Any]:
            return self.pool(rig.world_size, options.device, options.hpu_mode).call(job, argument, seconds, plant)

        return jobs.Setup(str(files.folder), options, rig.world_size, self.settings.target.engine, plant), call

    def score(self, rig: Rig, rows: int, plant: str | None = None) -> Outcome:
        require_extra("eval", "lm-eval")
        data_folder = self.settings.eval_data
        if rig.options.adapter:
            return Outcome(Status.NOT_RUN, "the stored lm-eval answers are of the checkpoint without an adapter")
        if rig.options.quantizes:
            return Outcome(Status.NOT_RUN, "FP8's lm-eval scores are judged by the cost gate")
        self.references.require(ScoreBaseline, rig.subject)
        checkpoint, setup, call = self.prepare(rig, plant)
        stored = self.references.scores(rig.subject, checkpoint, data_folder)
        device, answers = call(jobs.evaluate, (setup, list(EVAL_TASKS), rows, data_folder))[0]
        outcome = judge_scores(stored, answers, setup.options.precision)
        return replace(
            outcome, summary=f"{outcome.summary}, on {device}", evidence=replace(outcome.evidence, device=device)
        )

    def _name_the_card(self, rig: Rig) -> str:
        options = self.settings.target.bare_options(rig.options.hpu_mode)
        pool = self.pool(rig.world_size, options.device, options.hpu_mode)
        return pool.call(jobs.name_the_card, options, _DEADLINES["tiny"])[0]

    def _check_outputs(self, rig: Rig, workload: str, plant: str | None) -> Outcome:
        if not needs_variant(rig, workload):
            self.references.require(OutputBaseline, rig.subject)
        engine = self.declaration(rig, workload in SEARCHES)
        if engine.cannot or (workload == "chat" and not engine.can_sample):
            return Outcome(
                Status.NOT_RUN, f"{self.settings.target.engine.name}: {engine.cannot or 'it does not sample'}"
            )
        checkpoint, setup, call = self.prepare(rig, plant)
        requests, fp8_scales = self.expectations.of(rig, workload)
        if requests:
            return OutputCase(checkpoint, setup, requests, call, engine, fp8_scales=fp8_scales, workload=workload).run()
        if workload == "chat" and not load_tokenizer(checkpoint).chat_template:
            return Outcome(Status.NOT_RUN, "this checkpoint has no chat template")
        raise GaudiModelsError(f"the baseline has no {workload} workload; run: {record_command(rig.subject)}")

    def _time(self, case: Case, plant: str | None) -> Outcome:
        if case.training or (case.subject.segments and case.emulated_card):
            return Outcome(Status.NOT_RUN, "training is not timed, and nor is CLIPSeg on the emulator")
        if case.subject.segments:
            from gaudi_models.suite.segmentation_job import Scene, time_runs

            setup, call = self._in_ranks(self.rig(case), files := case.subject.files(), plant)
            timed = ThroughputCase(case, files, setup, Scene(), call, time_runs)
        else:
            checkpoint, setup, call = self.prepare(self.rig(case), plant)
            stored = self.expectations.of(self.rig(case), case.workload)[0]
            request = trials_of(stored, case.workload)[0].request if case.workload in SEARCHES else stored[0].request()
            timed = ThroughputCase(case, checkpoint, setup, request, call)
            if case.emulated_card:
                return timed.count(checkpoint.config.num_layers)
        if self.settings.update_thresholds:
            return timed.record(BaselineStore(self.settings.scratch))
        return timed.judge(self.store, self.settings.target.selector(case))
