"""Gate 2: first-token and decode time against thresholds recorded on the same device and software.

Each timed run is followed by a probe: fixed work that runs none of our code. A slow run beside a slow probe
says something about the machine, not about the model.
"""

from collections.abc import Callable, Sequence
from statistics import median

from gaudi_models.base.distance import brief
from gaudi_models.engines.measures import Timing
from gaudi_models.suite.evidence import SPEED, Evidence
from gaudi_models.suite.results import Outcome, Status
from gaudi_models.suite.store.thresholds import PHASES, CaseThresholds, Threshold, phase_in_words, threshold_of

NOISY_SPREAD = 0.15
STALE_GAIN = 0.2  # beyond the allowed drop; a threshold that far behind would let a real loss pass
RUNS_PER_ROUND = 5
ROUNDS_TO_FAIL = 3
ROUNDS_TO_RECORD = 6


Round = Sequence[Timing]


def phases_of(runs: Round) -> list[str]:
    return [phase for phase in PHASES if getattr(runs[0], phase) or phase != PHASES[-1]]


def outrun_phases(stored: CaseThresholds, rounds: Sequence[Round]) -> list[str]:
    """Those whose threshold is stale, since every round was far faster."""

    def outrun(threshold: Threshold, phase: str) -> bool:
        return all(-threshold.drop(_typical(runs, phase)) > STALE_GAIN + threshold.allowed_drop for runs in rounds)

    return [phase for phase in stored.phases if outrun(getattr(stored, phase), phase)]


def record_thresholds(fingerprint: str, time_round: Callable[[], Round]) -> tuple[CaseThresholds, Outcome]:
    rounds = [time_round() for _ in range(ROUNDS_TO_RECORD)]
    phases = phases_of(rounds[0])
    found = {phase: threshold_of([_typical(runs, phase) for runs in rounds]) for phase in (*phases, "probe")}
    recorded = CaseThresholds(fingerprint, reason="", **found)
    summary = ", ".join(f"{phase_in_words(each, found[each].seconds)} ±{found[each].spread:.0%}" for each in phases)
    if max(found[phase].spread for phase in phases) > NOISY_SPREAD:
        return recorded, Outcome(Status.INCONCLUSIVE, f"too noisy to record: {summary}")
    return recorded, Outcome(Status.PASS, f"measured {summary}")


def judge_throughput(stored: CaseThresholds, time_round: Callable[[], Round]) -> Outcome:
    """A phase passes in the first round that is within its threshold, so a drop has to repeat."""
    rounds: list[Round] = []
    slow = stored.phases

    def drop(runs: Round, phase: str) -> float:
        return getattr(stored, phase).drop(_typical(runs, phase))

    def describe(phase: str) -> str:
        threshold, best = getattr(stored, phase), min(_typical(runs, phase) for runs in rounds)
        return (
            f"{phase_in_words(phase, best)} against {1000 * threshold.seconds:.1f} ms "
            f"(speed {-threshold.drop(best):+.0%}, limit -{threshold.allowed_drop:.0%})"
        )

    def size(phase: str) -> float:
        threshold, best = getattr(stored, phase), min(_typical(runs, phase) for runs in rounds)
        return (best / threshold.seconds - 1) / threshold.allowed_drop

    while slow and len(rounds) < ROUNDS_TO_FAIL:
        rounds.append(time_round())
        slow = [phase for phase in slow if drop(rounds[-1], phase) > getattr(stored, phase).allowed_drop]
    summary = "; ".join(map(describe, slow or stored.phases))
    if not slow:
        stale = " and ".join(outrun_phases(stored, rounds))
        return Outcome(Status.PASS, f"stale baseline, since {stale} got far faster: {summary}" if stale else summary)

    machine = max(0.0, median(drop(runs, "probe") for runs in rounds))
    if machine > stored.probe.allowed_drop:
        return Outcome(Status.INCONCLUSIVE, f"the machine itself is {machine:.0%} slower than recorded: {summary}")
    for phase in slow:
        # Noise only ever adds time, so a real slowdown shows in the very fastest run too.
        threshold, fastest = (getattr(stored, phase), min(getattr(run, phase) for runs in rounds for run in runs))
        if threshold.drop(fastest) > threshold.allowed_drop + machine:
            return slowdown(f"slower in {len(rounds)} rounds of {len(rounds)}: {summary}", max(map(size, slow)))
    return Outcome(Status.INCONCLUSIVE, f"the runs scatter too widely to tell: {summary}")


def slowdown(summary: str, size: float) -> Outcome:
    """`size` is the added time over the allowed share, which has no upper bound as lost speed has."""
    return Outcome(Status.REGRESSION, summary, evidence=Evidence(symptoms=[SPEED], sizes={SPEED: brief(size)}))


def _typical(runs: Round, phase: str) -> float:
    return median(getattr(run, phase) for run in runs)
