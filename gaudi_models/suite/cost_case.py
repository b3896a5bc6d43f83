"""Measuring one quantisation's cost, and holding it to the stored one or storing it."""

import operator
import shlex
from dataclasses import astuple, dataclass, replace
from typing import TYPE_CHECKING

from gaudi_models.errors import OptionError
from gaudi_models.extras import require_extra
from gaudi_models.fingerprint import is_partial
from gaudi_models.suite.baseline import Origin
from gaudi_models.suite.case import Rig
from gaudi_models.suite.cost_job import CostOrder, measure_cost
from gaudi_models.suite.evidence import Judged
from gaudi_models.suite.gates.cost import Cost, CostBaseline, CostLimits, bf16_moved, judge_cost
from gaudi_models.suite.outcome import Outcome, Status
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
            return _with_judged(outputs, Judged(reasons=["the cost was not measured"]))
        outcome = suite.guarded(self.rig, lambda: self._measure(suite, record_in, missing, plant))
        outcome = _with_judged(outcome, outputs.evidence.judged)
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
        order = CostOrder(bf16, setup, self.windows, self.rows, suite.settings.eval_data)
        store = None if record_in else suite.store
        stored = store.find(CostBaseline, checkpoint, name) if store else None
        device, software, cost = call(measure_cost, order)[0]
        outcome = judge_cost(cost, stored.cost if stored else None, self.limits, device)
        if stored and outcome.status is Status.REGRESSION and self._is_outdated(stored, cost):
            stored, outcome = None, judge_cost(cost, None, self.limits, device)
        if stored or outcome.status is not Status.PASS:
            return outcome
        if record_in:
            origin = Origin(rig.subject.provenance, checkpoint.fingerprint(), f"gaudi-models on {device}", software)
            path = record_in.keep(name, CostBaseline(origin, cost))
            return replace(outcome, summary=f"{outcome.summary}; recorded as {path.stem}")
        if store and store.namesakes(CostBaseline, name):
            summary = (
                f"the checkpoint has changed since the cost {name} was stored; store it anew with --update-baselines"
            )
            return replace(outcome, status=Status.ERROR, summary=summary)
        if missing:
            return replace(outcome, status=Status.ERROR, summary=f"no cost is stored as {name}; {missing}")
        return replace(outcome, summary=f"{outcome.summary}; no earlier cost is stored")

    def _is_outdated(self, stored: CostBaseline, cost: Cost) -> bool:
        """A partial fingerprint misses an edit inside a tensor, which the unquantised model's loss shows."""
        return bool(self.rig.subject.source) and is_partial(stored.origin.fingerprint) and bf16_moved(cost, stored.cost)


def _with_judged(outcome: Outcome, more: Judged) -> Outcome:
    judged = Judged(*map(operator.add, astuple(outcome.evidence.judged), astuple(more)))
    return replace(outcome, evidence=replace(outcome.evidence, judged=judged))
