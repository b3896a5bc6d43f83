"""The suite runs a case's gate, and turns whatever stops it into an outcome. pytest and the commands all drive it."""

import contextlib
import copy
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import Any

from gaudi_models.base.files import reports_folder
from gaudi_models.base.options import NOTHING, RunOptions
from gaudi_models.devices.choosing import SmallHostError, require_devices
from gaudi_models.engines.protocol import NATIVE, CannotError, ServerFailure, ServerNaN
from gaudi_models.engines.registry import Capabilities
from gaudi_models.engines.workers import jobs
from gaudi_models.engines.workers.crew import Workers
from gaudi_models.engines.workers.pool import RankCrash, RankError
from gaudi_models.errors import GaudiModelsError, UnavailableError, require_extra
from gaudi_models.inputs.quantization import declarations, declared_rounding
from gaudi_models.suite.cases.case import Case
from gaudi_models.suite.cases.platform import Platform
from gaudi_models.suite.cases.scenario import Scenario, Workload
from gaudi_models.suite.cases.selection import COST_ROWS, COST_WINDOWS
from gaudi_models.suite.evidence import CRASH, FAILURE, NUMBERS, Evidence, Judged
from gaudi_models.suite.gates.cost import CostPlan, cost_gate, with_judged
from gaudi_models.suite.gates.outdated import still_holds
from gaudi_models.suite.gates.outputs.gate import outputs_gate
from gaudi_models.suite.gates.ranks import CANNOT_SCORE, capabilities_for, require_able
from gaudi_models.suite.gates.scores import scores_gate
from gaudi_models.suite.gates.throughput.gate import throughput_gate
from gaudi_models.suite.gates.training import training_gate
from gaudi_models.suite.reference.capacity import require_memory
from gaudi_models.suite.reference.lookup import References
from gaudi_models.suite.reference.stored import StoredReferences
from gaudi_models.suite.results import NotRun, Outcome, Status
from gaudi_models.suite.samples.specs import UNQUANTIZED
from gaudi_models.suite.store.folder import SHIPPED, BaselineStore, Thresholds
from gaudi_models.suite.store.traffic import RecordedCase


@dataclass(frozen=True)
class SuiteSettings:
    platform: Platform
    scratch: Path  # where new baselines wait until the run is over
    _: KW_ONLY
    baselines: Path | None = None  # None: compute every reference
    with_shipped: bool = False  # whether the package's own references stand in for those that the folder lacks
    eval_data: str | None = None
    update_references: bool = False
    update_thresholds: bool = False
    deadline: float | None = None
    workloads: Sequence[str] = ()  # those that a computed reference needs; empty: all
    fault: str | None = None  # for every case; see `RankPool.call`
    computes_missing: bool = False  # whether a reference that is not stored is computed, whatever the tier
    reports: Path | None = None  # for a server's logs and saved requests; None: the usual folder


class Suite:
    def __init__(self, settings: SuiteSettings) -> None:
        self.settings = settings
        beneath = SHIPPED if settings.with_shipped else None
        self.store = BaselineStore(settings.baselines, beneath) if settings.baselines else None
        stored = StoredReferences(
            self.store, settings.scratch, settings.update_references, settings.workloads, settings.computes_missing
        )
        self.references = References(stored, settings.scratch, settings.eval_data, self._name_the_card)
        reports = os.path.abspath(settings.reports or reports_folder())
        self.workers = Workers(settings.platform.engine, settings.deadline, settings.fault, reports)

    def with_fault(self, fault: str | None) -> "Suite":
        """Returns a suite with this fault in its ranks. It shares this one's references and pools."""
        other = copy.copy(self)
        other.settings, other.workers = replace(self.settings, fault=fault), replace(self.workers, fault=fault)
        return other

    def with_reports(self, folder: Path) -> "Suite":
        """Returns a suite that saves a server's logs and failed requests there. It shares all else."""
        other = copy.copy(self)
        other.workers = replace(self.workers, reports=str(folder))
        return other

    def close(self) -> None:
        self.workers.close()

    def scenario(self, case: Case) -> Scenario:
        return self.settings.platform.scenario(case)

    def capabilities(self, scenario: Scenario) -> Capabilities:
        return capabilities_for(scenario, self.references, self.workers)

    def check(self, case: Case) -> Outcome:
        """Runs the gate that judges whether the case's results are right."""
        checks = {
            "outputs": self.check_outputs,
            "training": self.check_training,
            "segmentation": self.check_segmentation,
        }
        return checks[case.gate](case)

    def check_outputs(self, case: Case) -> Outcome:
        return self.judge(self.scenario(case))

    def record(self, case: Case) -> RecordedCase:
        """Sends a server its traffic, and leaves the judging for later."""
        from gaudi_models.suite.gates.serving.gate import record_case

        scenario, recorded = self.scenario(case), []

        def send() -> Outcome:
            recorded.append(record_case(scenario, self.references, self.workers))
            return Outcome(Status.PASS, "")

        outcome = outcome_of(send, lambda: self._require_room(scenario), self.workers.engine.name)
        if recorded:
            return recorded[0]
        ending: Any = {"status_name": outcome.status.name, "summary": outcome.summary}
        return RecordedCase(case.workload, **ending, symptoms=outcome.evidence.symptoms)

    def check_scores(self, case: Case) -> Outcome:
        return self.judge(self.scenario(case))

    def check_training(self, case: Case) -> Outcome:
        return self._run(training_gate, self.scenario(case), case)

    def check_segmentation(self, case: Case) -> Outcome:
        def gate(*arguments: Any) -> Outcome:
            require_extra("segment", "CLIPSeg")
            from gaudi_models.suite.gates.segmentation import segmentation_gate

            return segmentation_gate(*arguments)

        return self._run(gate, self.scenario(case))

    def check_throughput(self, case: Case) -> Outcome:
        """Outputs come first: a wrong result is reported as such, and is never timed or recorded."""
        if (outputs := self.check(case)).status is not Status.PASS:
            return _found_by(case.gate, outputs)
        missing = f"pytest --gate throughput --update-baselines {self.settings.platform.selector(case)}"
        thresholds, plan = self._thresholds(missing), self.settings.platform.timing
        return self._run(throughput_gate, self.scenario(case), case, thresholds, plan)

    def check_cost(self, case: Case) -> Outcome:
        if not (original := case.spec if case.fp8 else UNQUANTIZED.get(case.spec)):
            return Outcome(Status.NOT_RUN, "its unquantised original is not known; use `gaudi-models signoff`")
        missing = f"record it with: pytest --gate cost --update-baselines {self.settings.platform.selector(case)}"
        return self.cost(self.scenario(case), CostPlan(original, COST_WINDOWS, COST_ROWS), self._thresholds(missing))

    def check_contract(self, options: RunOptions, ranks: int, test: str, parameters: str) -> Outcome:
        """Runs `test`, named as `module:function`, in the ranks. `parameters` is a JSON object."""

        def check() -> Outcome:
            replies = self._on_the_card(options, ranks, jobs.run_contract, test, parameters)
            device, failure = max(replies, key=lambda reply: reply[1])
            if failure:
                return Outcome(Status.REGRESSION, f"the contract does not hold on {device}", failure)
            return Outcome(Status.PASS, f"holds on {device}")

        mode = self.settings.platform.mode_here(options.hpu_mode)
        return outcome_of(check, lambda: require_devices(options.device, ranks, mode))

    def judge(self, scenario: Scenario, shows_texts: bool = True) -> Outcome:
        """Judges lm-eval's questions if the workload asks for them, and otherwise the outputs."""
        if scenario.workload.eval_rows:
            return self._run(scores_gate, scenario)
        return _found_by("outputs", self._run(outputs_gate, scenario, shows_texts))

    def cost(self, scenario: Scenario, plan: CostPlan, thresholds: Thresholds) -> Outcome:
        """A wrong implementation is not measured."""
        if not self.workers.abilities().can_score:
            return Outcome(Status.NOT_RUN, f"{self.workers.engine.name}: {CANNOT_SCORE}")
        if (outputs := self.judge(replace(scenario, workload=Workload()))).status is not Status.PASS:
            return with_judged(outputs, Judged(reasons=["the cost was not measured"]))
        outcome = with_judged(self._run(cost_gate, scenario, plan, thresholds), outputs.evidence.judged)
        return replace(outcome, details=f"The implementation is right: {outputs.summary}\n\n{outcome.details}".strip())

    def _run(self, gate: Callable[..., Outcome], scenario: Scenario, *more: Any) -> Outcome:
        def check() -> Outcome:
            return gate(self._as_rounded(scenario), self.references, self.workers, *more)

        return outcome_of(
            lambda: self.references.stored.confirmed(check, still_holds),
            lambda: self._require_room(scenario),
            self.workers.engine.name,
        )

    def _as_rounded(self, scenario: Scenario) -> Scenario:
        """Our engine rounds nothing that a checkpoint declares, so its limits must not allow for that."""
        if self.workers.engine.name != NATIVE or not scenario.spec.source or scenario.spec.segments:
            return scenario
        try:
            checkpoint = self.references.checkpoint(scenario.spec, weights=False)
        except UnavailableError:  # The gate reports that, or a missing baseline before it.
            return scenario
        is_declared = declarations(checkpoint) and declared_rounding(checkpoint)
        return scenario.with_options(engine_rounds=(NOTHING,)) if is_declared else scenario

    def _require_room(self, scenario: Scenario) -> None:
        spec, options = scenario.spec, scenario.options
        require_devices(options.device, scenario.world_size, self.settings.platform.mode_here(options.hpu_mode))
        if spec.tier == "custom" or spec.segments:  # The suite's own decoders report a missing baseline first.
            require_able(scenario, self.references, self.workers)
        if spec.tier in ("full", "custom") and not spec.segments and self.workers.abilities().loads_checkpoints:
            with contextlib.suppress(UnavailableError):  # The gate reports that, or a missing baseline first.
                require_memory(spec.name, self.references.checkpoint(spec, weights=False), options, scenario.world_size)

    def _thresholds(self, missing: str) -> Thresholds:
        fresh = BaselineStore(self.settings.scratch) if self.settings.update_thresholds else None
        return Thresholds(self.store, fresh, missing)

    def _name_the_card(self, scenario: Scenario) -> str:
        options = self.settings.platform.bare_options(scenario.options.hpu_mode)
        return self._on_the_card(options, scenario.world_size, jobs.name_the_card)[0]

    def _on_the_card(self, options: RunOptions, ranks: int, job: Callable[..., Any], *more: Any) -> list[Any]:
        """Runs a job that asks about the device and not about a model, so no fault is planted in it."""
        return replace(self.workers, fault=None).caller(options, ranks)(job, options, *more)


def outcome_of(check: Callable[[], Outcome], require_room: Callable[[], None], engine: str = "the engine") -> Outcome:
    """Only a host that is too small excuses a case. A card that fails to open, or to be counted, does not."""
    try:
        try:
            require_room()
        except SmallHostError as error:
            return Outcome(Status.NOT_RUN, str(error))
        return check()
    except NotRun as error:
        return Outcome(Status.NOT_RUN, str(error))
    except CannotError as error:
        return Outcome(Status.NOT_RUN, f"{engine}: {error}")
    except ServerFailure as error:
        symptom = NUMBERS if isinstance(error, ServerNaN) else FAILURE
        return Outcome(Status.REGRESSION, str(error), evidence=Evidence(symptoms=[symptom]))
    except RankCrash as error:
        return crashed(error)
    except RankError as error:
        return Outcome(Status.ERROR, str(error), error.logs)
    except GaudiModelsError as error:
        return Outcome(Status.UNAVAILABLE if isinstance(error, UnavailableError) else Status.ERROR, str(error))


def crashed(error: RankCrash) -> Outcome:
    return Outcome(Status.REGRESSION, str(error), error.logs, Evidence(symptoms=[f"{CRASH} {error.exception}"]))


def _found_by(gate: str, outcome: Outcome) -> Outcome:
    """Names the gate, so that a failure declared for it is known in the gates that run it first."""
    if outcome.status is not Status.REGRESSION:
        return outcome
    return replace(outcome, evidence=replace(outcome.evidence, gate=gate))


@contextlib.contextmanager
def temporary_suite(platform: Platform, **settings: Any) -> Iterator[Suite]:
    """For one command: what it computes goes when it ends. The keywords are those of `SuiteSettings`."""
    with (
        tempfile.TemporaryDirectory(prefix="gaudi-models-run-") as scratch,
        contextlib.closing(Suite(SuiteSettings(platform, Path(scratch), **settings))) as suite,
    ):
        yield suite
