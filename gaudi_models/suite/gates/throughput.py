"""Gate 2: first-token and decode time against thresholds recorded on the same device and software.

Each timed run is followed by a probe: fixed work that runs none of our code. A slow run beside a slow probe
says something about the machine, not about the model.
"""

import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import median
from typing import ClassVar

from gaudi_models.fingerprint import same_checkpoint
from gaudi_models.suite.evidence import SPEED, Evidence, brief
from gaudi_models.suite.outcome import Outcome, Status
from gaudi_models.suite.subjects import is_custom

TOLERANCE = 0.05
NOISY_SPREAD = 0.15
STALE_GAIN = 0.2  # beyond the allowed drop; a threshold that far behind would let a real loss pass
RUNS_PER_ROUND = 5
ROUNDS_TO_FAIL = 3
ROUNDS_TO_RECORD = 6
PHASES = ("first_token", "decode")


@dataclass(frozen=True)
class Timing:
    """Seconds, for one run."""

    first_token: float
    decode: float  # per step
    probe: float


@dataclass(frozen=True)
class Threshold:
    seconds: float  # the median of the rounds' medians
    spread: float  # how far the furthest round was from that, as a share

    def __post_init__(self) -> None:
        if not (0 < self.seconds < math.inf and 0 <= self.spread < math.inf):
            raise ValueError("seconds must be positive, and the spread a number")

    def drop(self, seconds: float) -> float:
        """The share of the speed that is lost."""
        return 1 - self.seconds / seconds

    @property
    def allowed_drop(self) -> float:
        return max(TOLERANCE, self.spread)


@dataclass(frozen=True)
class CaseThresholds:
    fingerprint: str
    first_token: Threshold
    decode: Threshold
    probe: Threshold
    reason: str = ""  # why it was accepted; empty if it was recorded


@dataclass(frozen=True)
class ThroughputBaseline:
    FOLDER: ClassVar[str] = "throughput"
    VERSION: ClassVar[int] = 1

    device: str
    software: dict[str, str]
    cases: dict[str, CaseThresholds]  # by id; a custom checkpoint whose name was taken adds a dot and a digest

    def thresholds_for(self, case_id: str, fingerprint: str) -> CaseThresholds | None:
        return self.cases.get(key) if (key := self._key(case_id, fingerprint)) else None

    def with_case(self, case_id: str, new: CaseThresholds) -> "ThroughputBaseline":
        """Custom checkpoints can share a name, so each replaces only its own thresholds."""
        suffix = hashlib.sha256(new.fingerprint.encode()).hexdigest()[:8]
        free = f"{case_id}.{suffix}" if case_id in self.cases and is_custom(case_id) else case_id
        key = self._key(case_id, new.fingerprint) or free
        return replace(self, cases=dict(sorted((self.cases | {key: new}).items())))

    def _key(self, case_id: str, fingerprint: str) -> str | None:
        alike = (key for key in self.cases if key.partition(".")[0] == case_id)
        return next(
            (key for key in alike if same_checkpoint(self.cases[key].fingerprint, fingerprint, weights_only=True)), None
        )


Round = Sequence[Timing]


def threshold_of(medians: Sequence[float]) -> Threshold:
    """From the median of each round."""
    centre = median(medians)
    return Threshold(float(f"{centre:.4g}"), round(max(abs(1 - centre / each) for each in medians), 3))


def outrun_phases(stored: CaseThresholds, rounds: Sequence[Round]) -> list[str]:
    """Those whose threshold is stale, since every round was far faster."""

    def outrun(threshold: Threshold, phase: str) -> bool:
        return all(-threshold.drop(_typical(runs, phase)) > STALE_GAIN + threshold.allowed_drop for runs in rounds)

    return [phase for phase in PHASES if outrun(getattr(stored, phase), phase)]


def record_thresholds(fingerprint: str, time_round: Callable[[], Round]) -> tuple[CaseThresholds, Outcome]:
    rounds = [time_round() for _ in range(ROUNDS_TO_RECORD)]
    first_token, decode, probe = (
        threshold_of([_typical(runs, phase) for runs in rounds]) for phase in (*PHASES, "probe")
    )
    recorded = CaseThresholds(fingerprint, first_token, decode, probe)
    summary = ", ".join(
        f"{phase} {1000 * each.seconds:.1f} ms ±{each.spread:.0%}"
        for phase, each in zip(PHASES, (recorded.first_token, recorded.decode), strict=True)
    )
    if max(recorded.first_token.spread, recorded.decode.spread) > NOISY_SPREAD:
        return recorded, Outcome(Status.INCONCLUSIVE, f"too noisy to record: {summary}")
    return recorded, Outcome(Status.PASS, f"measured {summary}")


def judge_throughput(stored: CaseThresholds, time_round: Callable[[], Round]) -> Outcome:
    """A phase passes in the first round that is within its threshold, so a drop has to repeat."""
    rounds: list[Round] = []
    slow = list(PHASES)

    def drop(runs: Round, phase: str) -> float:
        return getattr(stored, phase).drop(_typical(runs, phase))

    def describe(phase: str) -> str:
        threshold, best = getattr(stored, phase), min(_typical(runs, phase) for runs in rounds)
        return (
            f"{phase} {1000 * best:.1f} ms against {1000 * threshold.seconds:.1f} ms "
            f"(speed {-threshold.drop(best):+.0%}, limit -{threshold.allowed_drop:.0%})"
        )

    def size(phase: str) -> float:
        threshold, best = getattr(stored, phase), min(_typical(runs, phase) for runs in rounds)
        return (best / threshold.seconds - 1) / threshold.allowed_drop

    while slow and len(rounds) < ROUNDS_TO_FAIL:
        rounds.append(time_round())
        slow = [phase for phase in slow if drop(rounds[-1], phase) > getattr(stored, phase).allowed_drop]
    summary = "; ".join(map(describe, slow or PHASES))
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
