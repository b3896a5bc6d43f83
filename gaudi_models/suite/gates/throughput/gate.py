"""Timing one case against its thresholds: recorded ones, or else imported ones."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from gaudi_models.base import traffic
from gaudi_models.base.request import Request
from gaudi_models.base.traffic import Wave
from gaudi_models.engines.measures import Timed
from gaudi_models.engines.protocol import CannotError
from gaudi_models.engines.workers import jobs
from gaudi_models.engines.workers.crew import Call, Workers
from gaudi_models.engines.workers.timing import count_traffic, time_load, time_runs
from gaudi_models.errors import GaudiModelsError
from gaudi_models.inputs.checkpoint import Checkpoint
from gaudi_models.inputs.text import load_tokenizer, positions_of
from gaudi_models.suite.cases.case import Case
from gaudi_models.suite.cases.scenario import Scenario
from gaudi_models.suite.cases.workloads import prompt_text
from gaudi_models.suite.evidence import SPEED, Judged, Speed
from gaudi_models.suite.gates.counts import judge_traffic
from gaudi_models.suite.gates.outputs.gate import spelt_out
from gaudi_models.suite.gates.ranks import ranks_for
from gaudi_models.suite.gates.throughput import imported, rounds
from gaudi_models.suite.gates.throughput.rounds import Round
from gaudi_models.suite.reference.lookup import References
from gaudi_models.suite.results import Outcome, Status
from gaudi_models.suite.store.folder import BaselineStore, Thresholds, add_thresholds, machine_name
from gaudi_models.suite.store.thresholds import CaseThresholds, ThroughputBaseline

_PROMPT_TOKENS, _NEW_TOKENS = 128, 32  # of each request that a server is timed on


def throughput_gate(
    scenario: Scenario, references: References, workers: Workers, case: Case, thresholds: Thresholds
) -> Outcome:
    """Thresholds are stored by the `case`'s id."""
    if case.training or (case.spec.segments and case.emulated_card):
        return Outcome(Status.NOT_RUN, "training is not timed, and nor is CLIPSeg on the emulator")
    engine = workers.abilities()
    if case.emulated_card and not engine.keeps_counts:
        raise CannotError("it keeps no counts, and the emulator's timings would be the CPU's")
    checkpoint, (setup, call) = references.checkpoint(scenario.spec), ranks_for(scenario, references, workers)
    if case.spec.segments:
        from gaudi_models.engines.native import segmentation

        timed = ThroughputCase(case, checkpoint, setup, segmentation.Scene(), call, segmentation.time_runs)
    elif engine.takes_traffic:
        timed = ThroughputCase(
            case, checkpoint, setup, timed_load(checkpoint, case.concurrency), call, time_load, False
        )
    else:
        if scenario.requests or scenario.workload.searches:
            request = spelt_out(scenario, references, workers).requests[0]
        else:
            request = references.requests(scenario)[0][0].request()
        # A timing of `generate` includes listing the likeliest tokens, which another project's figures do not.
        timed = ThroughputCase(case, checkpoint, setup, request, call, takes_imported=engine.times_itself)
        if case.emulated_card:
            return timed.count(checkpoint.num_layers)
    return (
        timed.record(thresholds.record_in)
        if thresholds.record_in
        else timed.judge(thresholds.store, thresholds.missing)
    )


def timed_load(checkpoint: Checkpoint, concurrency: int) -> Wave:
    """Each of the server's places is taken twice, so that requests arrive while others decode."""
    at_once, room = concurrency or 1, (positions_of(checkpoint) or _PROMPT_TOKENS + _NEW_TOKENS) - _NEW_TOKENS
    prompt = load_tokenizer(checkpoint).encode(prompt_text(0), verbose=False)[: min(_PROMPT_TOKENS, room)]
    return Wave([traffic.Call(prompt, _NEW_TOKENS)] * 2 * at_once, at_once)


@dataclass
class ThroughputCase:
    case: Case
    checkpoint: Checkpoint
    setup: jobs.Setup
    request: Any  # what `timer` takes
    call: Call
    timer: Callable[..., Timed] = time_runs
    takes_imported: bool = True

    def count(self, num_layers: int) -> Outcome:
        """On the emulated card."""
        if not self.case.fast_path:
            raise GaudiModelsError("the emulator counts launches for cases with graphs or compile only")
        counted = self.call(count_traffic, self.setup, self.request)[0]
        outcome = judge_traffic(counted, self.setup.options, num_layers)
        return replace(outcome, evidence=replace(outcome.evidence, judged=_judged(self.request)))

    def record(self, fresh: BaselineStore) -> Outcome:
        clock = _Clock(self, self.request)
        recorded, outcome = rounds.record_thresholds(self.checkpoint.fingerprint(), clock.time_round)
        if outcome.status is Status.PASS:
            add_thresholds(
                fresh, clock.machine, ThroughputBaseline(clock.device, clock.software, {self.case.id: recorded})
            )
        return clock.with_evidence(outcome)

    def judge(self, store: BaselineStore | None, missing: str) -> Outcome:
        clock = _Clock(self, self.request)
        known = store.read(ThroughputBaseline, clock.machine) if store else None
        if known and (stored := known.thresholds_for(self.case.id, self.checkpoint.fingerprint())):
            outcome = clock.with_evidence(rounds.judge_throughput(stored, clock.time_round), stored)
        elif (
            store
            and self.takes_imported
            and (figures := imported.figures_for(store.all(imported.ImportedBaseline), clock.device, self.case))
        ):
            outcome = self._judge_imported(figures)
        else:
            versions = ", ".join(f"{package} {version}" for package, version in clock.software.items())
            changed = "the checkpoint has changed, so there is " if known and self.case.id in known.cases else ""
            raise GaudiModelsError(
                f"{changed}no throughput threshold for this case on {clock.device} with {versions}; "
                f"on a quiet machine, record one with: {missing}"
                + (", and commit it" if self.setup.options.on_gaudi else "")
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
        warm = case.call(case.timer, case.setup, request, 0)[0]
        self.device, self.software = warm.device, warm.software
        self.machine = machine_name(self.device, self.software)

    def time_round(self) -> Round:
        case = self._case
        self._rounds.append(case.call(case.timer, case.setup, self._request, rounds.RUNS_PER_ROUND)[0].runs)
        return self._rounds[-1]

    def with_evidence(
        self, outcome: Outcome, stored: CaseThresholds | None = None, is_imported: bool = False
    ) -> Outcome:
        phases, request = (*rounds.phases_of(self._rounds[0]), "probe"), self._request
        rows = len(request.prompts) if isinstance(request, Request) else getattr(request, "at_once", 1)
        speed = Speed(
            machine=self.machine,
            software=self.software,
            fingerprint=self._case.checkpoint.fingerprint(),
            batch_size=rows,
            seconds={phase: [[getattr(run, phase) for run in runs] for runs in self._rounds] for phase in phases},
            thresholds={phase: getattr(stored, phase).seconds for phase in (*stored.phases, "probe")} if stored else {},
            stale=bool(stored and outcome.status is Status.PASS and rounds.outrun_phases(stored, self._rounds)),
            imported=is_imported,
        )
        judged = _judged(self._request)
        if outcome.status is Status.INCONCLUSIVE:
            judged = Judged(rows_left=judged.rows, steps_left=judged.steps, reasons=["the timing was inconclusive"])
        return replace(outcome, evidence=replace(outcome.evidence, device=self.device, speed=speed, judged=judged))


def _judged(request: Any) -> Judged:
    if isinstance(request, Wave):
        return Judged(len(request.calls), sum(call.max_new_tokens for call in request.calls))
    if not isinstance(request, Request):
        return Judged(rows=1, steps=1)
    return Judged(len(request.prompts), len(request.prompts) * request.max_new_tokens)
