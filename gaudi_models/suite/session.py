"""Each gate's check of one case. pytest and the commands all drive this."""

import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from gaudi_models.devices import require_devices
from gaudi_models.errors import GaudiModelsError
from gaudi_models.extras import require_extra
from gaudi_models.generation.text import load_tokenizer
from gaudi_models.options import RunOptions
from gaudi_models.suite import jobs
from gaudi_models.suite.baseline import OutputBaseline
from gaudi_models.suite.case import Case, Rig
from gaudi_models.suite.cost_case import CostCase
from gaudi_models.suite.expectations import needs_variant
from gaudi_models.suite.gates.scores import ScoreBaseline, judge_scores
from gaudi_models.suite.harness import Harness, SuiteSettings, outcome_of
from gaudi_models.suite.outcome import Outcome, Status
from gaudi_models.suite.output_case import OutputCase
from gaudi_models.suite.references import record_command
from gaudi_models.suite.selection import COST_ROWS, COST_WINDOWS, EVAL_TASKS, EvalCase
from gaudi_models.suite.store import BaselineStore
from gaudi_models.suite.subjects import UNQUANTIZED
from gaudi_models.suite.target import Target
from gaudi_models.suite.throughput_case import ThroughputCase
from gaudi_models.suite.trials import trials_of
from gaudi_models.suite.workloads import FINETUNE, SEARCHES

_OUTPUTS_ONLY = Outcome(Status.NOT_RUN, "other engines are judged by the outputs gate alone")


class Suite(Harness):
    def check_outputs(self, case: Case, plant: str | None = None) -> Outcome:
        return self.check_rig(self.rig(case), case.workload, plant)

    def check_rig(self, rig: Rig, workload: str, plant: str | None = None) -> Outcome:
        return _found_by("outputs", self.guarded(rig, lambda: self._check_outputs(rig, workload, plant)))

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

            setup, call = self.in_ranks(self.rig(case), case.subject.files(), plant)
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
            return _found_by(case.gate, outputs)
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
            replies = self.call_on_card(options, ranks, jobs.run_contract, (options, test, parameters))
            device, failure = max(replies, key=lambda reply: reply[1])
            if failure:
                return Outcome(Status.REGRESSION, f"the contract does not hold on {device}", failure)
            return Outcome(Status.PASS, f"holds on {device}")

        return outcome_of(check, lambda: require_devices(options.device, ranks))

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
        outcome = judge_scores(stored, answers, setup.options.precision, rows)
        return replace(
            outcome, summary=f"{outcome.summary}, on {device}", evidence=replace(outcome.evidence, device=device)
        )

    def _check_outputs(self, rig: Rig, workload: str, plant: str | None) -> Outcome:
        if not needs_variant(rig, workload):
            self.references.require(OutputBaseline, rig.subject)
        engine = self.require_served(rig, searches=workload in SEARCHES, samples=workload == "chat")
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

            setup, call = self.in_ranks(self.rig(case), files := case.subject.files(), plant)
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


def _found_by(gate: str, outcome: Outcome) -> Outcome:
    """So that a failure declared for this gate is known in the gates that run it first."""
    if outcome.status is not Status.REGRESSION:
        return outcome
    return replace(outcome, evidence=replace(outcome.evidence, gate=gate))


@contextlib.contextmanager
def temporary_suite(target: Target, **settings: Any) -> Iterator[Suite]:
    """For one command: what it computes goes when it ends. The keywords are those of `SuiteSettings`."""
    with (
        tempfile.TemporaryDirectory(prefix="gaudi-models-run-") as scratch,
        contextlib.closing(Suite(SuiteSettings(target, Path(scratch), **settings))) as suite,
    ):
        yield suite
