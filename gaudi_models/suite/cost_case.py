"""Measuring one quantisation's cost, and holding it to the stored one or storing it."""

import shlex
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from gaudi_models.errors import GaudiModelsError, OptionError
from gaudi_models.extras import require_extra
from gaudi_models.suite.baseline import Origin
from gaudi_models.suite.case import Rig
from gaudi_models.suite.cost_job import CostOrder, measure_cost
from gaudi_models.suite.gates.cost import CostBaseline, CostLimits, judge_cost
from gaudi_models.suite.outcome import NotRun, Outcome, Status
from gaudi_models.suite.store import BaselineStore
from gaudi_models.suite.subjects import Subject

if TYPE_CHECKING:
    from gaudi_models.suite.session import Suite


@dataclass(frozen=True)
class CostCase:
    rig: Rig
    unquantized: Subject
    windows: int
    rows: int
    limits: CostLimits = CostLimits()  # noqa: RUF009

    def run(
        self, suite: "Suite", record_in: BaselineStore | None, missing: str = "", plant: str | None = None
    ) -> Outcome:
        """A wrong implementation is not measured. `missing` says how to store a cost, if one is needed."""
        outputs = suite.check_rig(self.rig, "mixed", plant)
        if outputs.status is not Status.PASS:
            return outputs
        outcome = suite.guarded(self.rig, lambda: self._measure(suite, record_in, missing, plant))
        return replace(outcome, details=f"The implementation is right: {outputs.summary}\n\n{outcome.details}".strip())

    def _measure(self, suite: "Suite", record_in: BaselineStore | None, missing: str, plant: str | None) -> Outcome:
        require_extra("eval", "the cost gate")
        rig, rounding = self.rig, suite.expectations.rounding(self.rig)
        checkpoint, setup, call = suite.prepare(rig, plant)
        plain = replace(rig.options, dtype="bfloat16", fp8=None, flash_fp8=False)
        original, bf16, _ = suite.prepare(Rig(self.unquantized, plain, rig.world_size))
        if original.gptq or original.config.vocab_size != checkpoint.config.vocab_size:
            raise OptionError(f"{shlex.quote(str(original.folder))} is not an unquantised checkpoint of this model")
        name = "-".join([rig.subject.name, rounding.label if rounding else "gptq"])
        stored = suite.store.read(CostBaseline, name) if suite.store and not record_in else None
        if stored and not checkpoint.matches(stored.origin.fingerprint):
            raise GaudiModelsError(f"the stored cost {name} is of other weights; store it anew with --update-baselines")
        if missing and not (stored or record_in):
            raise NotRun(f"no cost is stored as {name}; {missing}")
        order = CostOrder(bf16, setup, self.windows, self.rows, suite.settings.eval_data)
        device, software, cost = call(measure_cost, order)[0]
        outcome = judge_cost(cost, stored.cost if stored else None, self.limits, device)
        if record_in and outcome.status is Status.PASS:
            origin = Origin(rig.subject.provenance, checkpoint.fingerprint(), f"gaudi-models on {device}", software)
            record_in.write(name, CostBaseline(origin, cost))
            return replace(outcome, summary=f"{outcome.summary}; recorded as {name}")
        return outcome if stored else replace(outcome, summary=f"{outcome.summary}; no earlier cost is stored")
