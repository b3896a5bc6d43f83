"""Timing one case against its thresholds: recorded ones, or else imported ones."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from gaudi_models.errors import GaudiModelsError
from gaudi_models.model_folder import ModelFolder
from gaudi_models.request import Request
from gaudi_models.suite import jobs
from gaudi_models.suite.case import Case
from gaudi_models.suite.evidence import SPEED, Judged, Speed
from gaudi_models.suite.gates import imported, throughput
from gaudi_models.suite.gates.counts import judge_traffic
from gaudi_models.suite.gates.throughput import CaseThresholds, Round, ThroughputBaseline
from gaudi_models.suite.outcome import Outcome, Status
from gaudi_models.suite.output_case import Call
from gaudi_models.suite.store import BaselineStore, machine_name
from gaudi_models.suite.throughput_job import Timed, count_traffic, time_runs
from gaudi_models.suite.update import add_thresholds


@dataclass
class ThroughputCase:
    case: Case
    checkpoint: ModelFolder
    setup: jobs.Setup
    request: Any  # what `timer` takes
    call: Call
    timer: Callable[[Any], Timed] = time_runs

    def count(self, num_layers: int) -> Outcome:
        """On the emulated card."""
        if not self.case.fast_path:
            raise GaudiModelsError("the emulator counts launches for cases with graphs or compile only")
        traffic = self.call(count_traffic, (self.setup, self.request))[0]
        outcome = judge_traffic(traffic, self.setup.options, num_layers)
        return replace(outcome, evidence=replace(outcome.evidence, judged=_judged(self.request)))

    def record(self, fresh: BaselineStore) -> Outcome:
        clock = _Clock(self, self.request)
        recorded, outcome = throughput.record_thresholds(self.checkpoint.fingerprint(), clock.time_round)
        if outcome.status is Status.PASS:
            add_thresholds(
                fresh, clock.machine, ThroughputBaseline(clock.device, clock.software, {self.case.id: recorded})
            )
        return clock.with_evidence(outcome)

    def judge(self, store: BaselineStore | None, selector: str) -> Outcome:
        clock = _Clock(self, self.request)
        known = store.read(ThroughputBaseline, clock.machine) if store else None
        if known and (stored := known.thresholds_for(self.case.id, self.checkpoint.fingerprint())):
            outcome = clock.with_evidence(throughput.judge_throughput(stored, clock.time_round), stored)
        elif store and (figures := imported.figures_for(store.all(imported.ImportedBaseline), clock.device, self.case)):
            outcome = self._judge_imported(figures)
        else:
            versions = ", ".join(f"{package} {version}" for package, version in clock.software.items())
            changed = "the checkpoint has changed, so there is " if known and self.case.id in known.cases else ""
            raise GaudiModelsError(
                f"{changed}no throughput threshold for this case on {clock.device} with {versions}; "
                f"on a quiet machine, record one with: pytest --gate throughput --update-baselines {selector}"
                + (" (or all of them: make hpu_thresholds), and commit it" if self.setup.options.on_gaudi else "")
            )
        return replace(outcome, summary=f"{outcome.summary}, on {clock.device}")

    def _judge_imported(self, figures: list[imported.ImportedFigure]) -> Outcome:
        """Each at its own batch size. The worst speaks for the case, or else the smallest batch."""
        outcomes = []
        for figure in figures:
            prompt = self.request.prompts[-1][: imported.PROMPT_TOKENS]
            clock = _Clock(self, Request([prompt] * figure.batch_size, imported.NEW_TOKENS))
            outcomes.append(clock.with_evidence(imported.judge_imported(figure, clock.time_round), is_imported=True))
        first = min(outcomes, key=lambda each: (each.status is Status.PASS, -each.evidence.sizes.get(SPEED, 0)))
        rows, steps = (sum(getattr(each.evidence.judged, name) for each in outcomes) for name in ("rows", "steps"))
        details = "\n".join(outcome.summary for outcome in outcomes if outcome is not first)
        return replace(first, details=details, evidence=replace(first.evidence, judged=Judged(rows, steps)))


class _Clock:
    """Times one request, and keeps every round."""

    def __init__(self, case: ThroughputCase, request: Any) -> None:
        self._case, self._request = case, request
        self._rounds: list[Round] = []
        warm = case.call(case.timer, (case.setup, request, 0))[0]
        self.device, self.software = warm.device, warm.software
        self.machine = machine_name(self.device, self.software)

    def time_round(self) -> Round:
        order = (self._case.setup, self._request, throughput.RUNS_PER_ROUND)
        self._rounds.append(self._case.call(self._case.timer, order)[0].runs)
        return self._rounds[-1]

    def with_evidence(
        self, outcome: Outcome, stored: CaseThresholds | None = None, is_imported: bool = False
    ) -> Outcome:
        phases = (*throughput.PHASES, "probe")
        speed = Speed(
            machine=self.machine,
            software=self.software,
            fingerprint=self._case.checkpoint.fingerprint(),
            batch_size=len(self._request.prompts) if isinstance(self._request, Request) else 1,
            seconds={phase: [[getattr(run, phase) for run in runs] for runs in self._rounds] for phase in phases},
            thresholds={phase: getattr(stored, phase).seconds for phase in phases if stored},
            stale=bool(stored and outcome.status is Status.PASS and throughput.outrun_phases(stored, self._rounds)),
            imported=is_imported,
        )
        judged = _judged(self._request)
        if outcome.status is Status.INCONCLUSIVE:
            judged = Judged(rows_left=judged.rows, steps_left=judged.steps, reasons=["the timing was inconclusive"])
        return replace(outcome, evidence=replace(outcome.evidence, device=self.device, speed=speed, judged=judged))


def _judged(request: Any) -> Judged:
    if not isinstance(request, Request):
        return Judged(rows=1, steps=1)
    return Judged(len(request.prompts), len(request.prompts) * request.max_new_tokens)
