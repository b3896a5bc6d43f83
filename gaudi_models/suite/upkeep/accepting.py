"""Taking a run's timings as the new thresholds."""

from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from statistics import median

from gaudi_models.errors import GaudiModelsError, first_broken
from gaudi_models.suite.evidence import MEMORY, SPEED
from gaudi_models.suite.gates.throughput.rounds import NOISY_SPREAD
from gaudi_models.suite.results import Result, Run, Status
from gaudi_models.suite.store.folder import BaselineStore
from gaudi_models.suite.store.thresholds import PHASES, CaseThresholds, ThroughputBaseline, threshold_of
from gaudi_models.suite.upkeep.listing import thresholds_in_words


def accept(store: BaselineStore, run: Run, patterns: Sequence[str], reason: str) -> list[str]:
    """All the chosen cases or none. Says what it wrote."""
    if run.plant:
        raise GaudiModelsError(f"this run had the planted fault {run.plant}, so its timings are no baseline")
    with store.locked():
        return _accept(store, run, patterns, reason)


def _accept(store: BaselineStore, run: Run, patterns: Sequence[str], reason: str) -> list[str]:
    machines: dict[str, ThroughputBaseline] = {}
    lines = []
    for result in {each.key: each for pattern in patterns for each in _chosen(run, pattern)}.values():
        speed = result.evidence.speed
        if problem := _refusal(result):
            raise GaudiModelsError(f"{result.id}: {problem}")
        assert speed
        empty = ThroughputBaseline(result.evidence.device, speed.software, {})
        stored = machines.get(speed.machine) or store.read(ThroughputBaseline, speed.machine) or empty
        accepted = _thresholds(result, stored.thresholds_for(result.id, speed.fingerprint), reason)
        machines[speed.machine] = stored.with_case(result.id, accepted)
        lines.append(f"{result.id}: {thresholds_in_words(accepted)}")
    return lines + [f"wrote {store.write(name, baseline)}" for name, baseline in machines.items()]


def _chosen(run: Run, pattern: str) -> list[Result]:
    named = [result for result in run.results if fnmatchcase(result.id, pattern)]
    if not named:
        raise GaudiModelsError(f"this run has no case {pattern}")
    timed = [result for result in named if result.gate == "throughput"]
    return [result for result in timed if result.proposes or result.status is not Status.NOT_RUN] or timed or named


def _refusal(result: Result) -> str | None:
    speed = result.evidence.speed
    wrong = set(result.evidence.symptoms) - {SPEED, MEMORY}
    return first_broken(
        (
            not wrong,
            "a wrong result cannot be accepted, since only the reference writes what results are held to; "
            "if it has to wait, declare it with `gaudi-models baselines known add`",
        ),
        (speed is not None, f"it was not timed ({result.status.value}: {result.summary})"),
        (not (speed and speed.imported), "it was timed on an imported workload; use pytest --update-baselines"),
        (not (speed and speed.rival), "it was timed beside a rival, with no probe; use pytest --update-baselines"),
        (result.status is not Status.INCONCLUSIVE, f"its timing was inconclusive ({result.summary})"),
    )


def _thresholds(result: Result, earlier: CaseThresholds | None, reason: str) -> CaseThresholds:
    """A run has fewer rounds than a recording, so the recorded spread stays if it is wider."""
    speed, found = result.evidence.speed, {}
    assert speed
    for phase in (phase for phase in (*PHASES, "probe") if phase in speed.seconds):
        threshold, old = threshold_of([median(runs) for runs in speed.seconds[phase]]), getattr(earlier, phase, None)
        if phase in PHASES and threshold.spread > NOISY_SPREAD:
            raise GaudiModelsError(f"{result.id}: too noisy to accept, with {phase} ±{threshold.spread:.0%}")
        found[phase] = replace(threshold, spread=max(threshold.spread, old.spread if old else 0))
    return CaseThresholds(speed.fingerprint, reason=reason, peak_memory=speed.peak_memory, **found)
