"""Timing one case against a rival, or else against its thresholds: recorded ones, or else imported ones."""

import itertools
import shlex
from dataclasses import dataclass, replace
from typing import Any

from gaudi_models.base import traffic
from gaudi_models.base.request import Request
from gaudi_models.base.traffic import Wave
from gaudi_models.devices.choosing import SmallHostError, require_devices
from gaudi_models.engines.protocol import CannotError
from gaudi_models.engines.rival import rival_of
from gaudi_models.engines.workers.crew import Call, Workers
from gaudi_models.engines.workers.jobs import Setup
from gaudi_models.engines.workers.timing import count_traffic, time_load, time_runs
from gaudi_models.errors import GaudiModelsError
from gaudi_models.inputs.checkpoint import Checkpoint
from gaudi_models.inputs.text import load_tokenizer, positions_of
from gaudi_models.suite.cases.case import Case
from gaudi_models.suite.cases.scenario import Scenario
from gaudi_models.suite.cases.timing import Size, TimingPlan
from gaudi_models.suite.cases.workloads import prompt_text
from gaudi_models.suite.evidence import SPEED, Judged
from gaudi_models.suite.gates.counts import judge_traffic
from gaudi_models.suite.gates.outputs.gate import spelt_out
from gaudi_models.suite.gates.ranks import ranks_for
from gaudi_models.suite.gates.throughput import imported, rounds
from gaudi_models.suite.gates.throughput.clock import Clock, Work
from gaudi_models.suite.reference.lookup import References
from gaudi_models.suite.results import NotRun, Outcome, Status
from gaudi_models.suite.store.folder import BaselineStore, Thresholds, add_thresholds
from gaudi_models.suite.store.thresholds import CaseThresholds, ThroughputBaseline

_PROMPT_TOKENS, _NEW_TOKENS = 128, 32  # of each request that a server is timed on


def throughput_gate(
    scenario: Scenario, references: References, workers: Workers, case: Case, thresholds: Thresholds, plan: TimingPlan
) -> Outcome:
    """Thresholds are stored by the `case`'s id."""
    if case.training or (case.spec.segments and case.emulated_card):
        return Outcome(Status.NOT_RUN, "training is not timed, and nor is CLIPSeg on the emulator")
    engine = workers.abilities()
    if case.emulated_card and (plan.against or not engine.keeps_counts):
        raise CannotError(
            "the emulator's timings would be the CPU's, and only our own engine's counts are judged there"
        )
    work, ranks = _work(scenario, references, workers, case), ranks_for(scenario, references, workers)
    timed = ThroughputCase(case, references.checkpoint(scenario.spec), work, *ranks, plan)
    if case.emulated_card:
        return timed.count()
    if plan.against:
        return _paired(timed, scenario, references, workers)
    if thresholds.record_in:
        return timed.record(thresholds.record_in)
    # A timing of `generate` includes listing the likeliest tokens, which another project's figures do not.
    return timed.judge(thresholds, engine.times_itself and not (engine.takes_traffic or case.size), workers.reports)


def timed_load(checkpoint: Checkpoint, concurrency: int, size: Size | None = None) -> Wave:
    """Each of the server's places is taken twice, so that requests arrive while others decode."""
    room = (positions_of(checkpoint) or _PROMPT_TOKENS + _NEW_TOKENS) - _NEW_TOKENS
    size = size or Size(concurrency or 1, min(_PROMPT_TOKENS, room), _NEW_TOKENS)
    return Wave([traffic.Call(_prompts(checkpoint, size)[0], size.new)] * 2 * size.batch, size.batch)


def _work(scenario: Scenario, references: References, workers: Workers, case: Case) -> Work:
    if case.spec.segments:
        from gaudi_models.engines.native import segmentation

        return Work(segmentation.time_runs, segmentation.Scene())
    checkpoint = references.checkpoint(scenario.spec)
    if workers.abilities().takes_traffic:
        return Work(time_load, timed_load(checkpoint, case.concurrency, case.size))
    if case.size:
        return Work(time_runs, Request(_prompts(checkpoint, case.size), case.size.new))
    if scenario.requests or scenario.workload.searches:
        return Work(time_runs, spelt_out(scenario, references, workers).requests[0])
    return Work(time_runs, references.requests(scenario)[0][0].request())


def _prompts(checkpoint: Checkpoint, size: Size) -> list[list[int]]:
    """The rows differ, so that they choose different experts."""
    if (positions := positions_of(checkpoint)) and size.prompt + size.new > positions:
        raise NotRun(f"{size.prompt + size.new:,} tokens are more than this checkpoint's {positions:,} positions")
    tokens = itertools.cycle(load_tokenizer(checkpoint).encode(prompt_text(0), verbose=False))
    return [list(itertools.islice(tokens, size.prompt + 1))[:-1] for _ in range(size.batch)]


def _paired(timed: "ThroughputCase", scenario: Scenario, references: References, workers: Workers) -> Outcome:
    named = timed.plan.against
    try:
        require_devices(scenario.options.device, 2 * scenario.world_size)
    except SmallHostError as error:
        raise NotRun(f"the rival has cards of its own; {error}") from error
    with rival_of(workers.engine, named) as engine, workers.beside(engine) as others:
        workers.close()  # A rank that has served other cases differs in speed from a new one.
        clock, (setup, call) = timed.clock(), ranks_for(scenario, references, others)

        def ask_the_rival(*arguments: Any) -> list[Any]:
            try:
                return call(*arguments)
            except GaudiModelsError as error:  # Its failure is no regression of the candidate's.
                cause = "; ".join([str(error), *getattr(error, "logs", "").splitlines()[-1:]])
                raise GaudiModelsError(f"the rival {named} could not be timed: {cause}") from error

        rival = Clock(timed.work, setup.from_anywhere(), ask_the_rival)
        outcome = rounds.judge_pairs(clock.rounds_beside(rival, timed.plan.timing_limit))
    outcome = rounds.with_memory(outcome, clock.peak_memory, rival.peak_memory)
    outcome = replace(outcome, summary=f"{outcome.summary}, beside {named} on {clock.device}")
    return clock.with_evidence(outcome, timed.checkpoint.fingerprint(), rival=named)


@dataclass
class ThroughputCase:
    case: Case
    checkpoint: Checkpoint
    work: Work
    setup: Setup
    call: Call
    plan: TimingPlan

    def clock(self) -> Clock:
        return Clock(self.work, self.setup, self.call)

    def count(self) -> Outcome:
        """On the emulated card."""
        if not self.case.fast_path:
            raise GaudiModelsError("the emulator counts launches for cases with graphs or compile only")
        counted = self.call(count_traffic, self.setup, self.work.request)[0]
        outcome = judge_traffic(counted, self.setup.options, self.checkpoint.num_layers)
        return replace(outcome, evidence=replace(outcome.evidence, judged=self.work.judged))

    def record(self, fresh: BaselineStore) -> Outcome:
        recorded, outcome = self._measure(clock := self.clock())
        if outcome.status is Status.PASS:
            machine = ThroughputBaseline(clock.device, clock.software, {self.case.id: recorded})
            add_thresholds(fresh, clock.machine, machine)
        return clock.with_evidence(outcome, recorded.fingerprint)

    def judge(self, thresholds: Thresholds, takes_imported: bool, reports: str) -> Outcome:
        clock, store, fingerprint = self.clock(), thresholds.store, self.checkpoint.fingerprint()
        known = store.read(ThroughputBaseline, clock.machine) if store else None
        stored = known.thresholds_for(self.case.id, fingerprint) if known else None
        others = store.all(imported.ImportedBaseline) if store and takes_imported and not stored else {}
        if stored:
            outcome = self._judge_stored(clock, stored)
        elif figures := imported.figures_for(others, clock.device, self.case):
            outcome = self._judge_imported(figures)
        elif self.plan.propose_thresholds:
            return self._propose(clock, store, reports)
        else:
            versions = ", ".join(f"{package} {version}" for package, version in clock.software.items())
            changed = "the checkpoint has changed, so there is " if known and self.case.id in known.cases else ""
            raise GaudiModelsError(
                f"{changed}no throughput threshold for this case on {clock.device} with {versions}; "
                f"on a quiet machine, record one with: {thresholds.missing}"
                + (", and commit it" if self.setup.options.on_gaudi else "")
            )
        return replace(outcome, summary=f"{outcome.summary}, on {clock.device}")

    def _measure(self, clock: Clock) -> tuple[CaseThresholds, Outcome]:
        taken = clock.rounds(self.plan.timing_limit)
        return rounds.record_thresholds(self.checkpoint.fingerprint(), taken, clock.peak_memory)

    def _judge_stored(self, clock: Clock, stored: CaseThresholds) -> Outcome:
        outcome = rounds.judge_throughput(stored, clock.rounds(self.plan.timing_limit))
        return clock.with_evidence(
            rounds.with_memory(outcome, clock.peak_memory, stored.peak_memory),
            self.checkpoint.fingerprint(),
            thresholds={phase: getattr(stored, phase).seconds for phase in (*stored.phases, "probe")},
            stale=outcome.status is Status.PASS and bool(rounds.outrun_phases(stored, clock.taken)),
        )

    def _propose(self, clock: Clock, store: BaselineStore | None, reports: str) -> Outcome:
        """Only a first night may end green so. After an upgrade, speed is the very thing that is in doubt."""
        recorded, measured = self._measure(clock)
        machines = store.all(ThroughputBaseline).values() if store else ()
        hardware = clock.device.partition(",")[0]
        is_in_doubt = any(self.case.id in each.cases and each.device.partition(",")[0] == hardware for each in machines)
        status, why = Status.NOT_RUN, "speed was not yet judged, for lack of thresholds"
        if is_in_doubt:
            status, why = Status.ERROR, "speed was not judged, since the thresholds are of other software or weights"
        if measured.status is not Status.PASS:
            return Outcome(status, f"{why}, and is too noisy to propose", measured.summary)
        words = ["*", "--run", reports, "--reason", "first thresholds"]
        words += ["--baselines", str(store.folder)] if store else []
        advice = f"accept this run's timings with: gaudi-models baselines accept {shlex.join(words)}"
        outcome = Outcome(status, f"{why}; {advice}", measured.summary)
        return clock.with_evidence(outcome, recorded.fingerprint, proposed=not is_in_doubt)

    def _judge_imported(self, figures: list[imported.ImportedFigure]) -> Outcome:
        """Each at its own batch size. The worst speaks for the case, or else the smallest batch."""
        outcomes, prompt = [], self.work.request.prompts[-1][: imported.PROMPT_TOKENS]
        for figure in figures:
            work = replace(self.work, request=Request([prompt] * figure.batch_size, imported.NEW_TOKENS))
            clock = Clock(work, self.setup, self.call)
            outcome = imported.judge_imported(figure, clock.round)
            outcomes.append(clock.with_evidence(outcome, self.checkpoint.fingerprint(), imported=True))
        first = min(outcomes, key=lambda each: (each.status is Status.PASS, -each.evidence.sizes.get(SPEED, 0)))
        rows, steps = (sum(getattr(each.evidence.judged, name) for each in outcomes) for name in ("rows", "steps"))
        details = "\n".join(outcome.summary for outcome in outcomes if outcome is not first)
        return replace(first, details=details, evidence=replace(first.evidence, judged=Judged(rows, steps)))
