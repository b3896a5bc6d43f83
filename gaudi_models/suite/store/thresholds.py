"""The baselines that belong to one machine: recorded thresholds, and another project's figures."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

from gaudi_models.inputs.fingerprint import same_checkpoint
from gaudi_models.suite.samples.specs import is_custom

TOLERANCE = 0.05
PHASES = ("first_token", "decode", "output_token")  # Only a server has the last.


@dataclass(frozen=True)
class Threshold:
    seconds: float  # the trimmed mean of the rounds' medians
    spread: float  # how far that may be off, as a share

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
    output_token: Threshold | None = None
    peak_memory: int = 0  # bytes, of the fullest card; 0 if it was not measured

    @property
    def phases(self) -> list[str]:
        return [phase for phase in PHASES if getattr(self, phase)]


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


def phase_in_words(phase: str, seconds: float) -> str:
    rate = f" ({1 / seconds:,.1f} tokens/s)" if phase == PHASES[-1] else ""
    return f"{phase} {1000 * seconds:.1f} ms{rate}"


class Loss(NamedTuple):
    """The share of the speed that is lost, with its 99% interval."""

    low: float
    middle: float
    high: float

    @property
    def added_time(self) -> float:
        return 1 / (1 - self.middle) - 1


def loss_of(ratios: Sequence[float]) -> Loss:
    """From each round's time over the earlier one."""
    return Loss(*(1 - 1 / each for each in _interval(ratios)))


def threshold_of(medians: Sequence[float]) -> Threshold:
    """From the median of each round."""
    _, centre, high = _interval(medians)
    return Threshold(float(f"{centre:.4g}"), round(1 - centre / high, 3))


def _interval(values: Sequence[float]) -> tuple[float, float, float]:
    """Of the geometric mean, less the highest fifth and the lowest: a busy machine spoils some rounds outright."""
    from scipy.stats.mstats import trimmed_mean_ci

    logs = list(map(math.log, values))
    low, high = trimmed_mean_ci(logs, alpha=0.01) if len(logs) > 1 else logs * 2
    return math.exp(low), math.exp((low + high) / 2), math.exp(high)


@dataclass(frozen=True)
class ImportedFigure:
    test: str  # its name at the source
    card: str
    model: str
    world_size: int
    fast_path: str
    batch_size: int
    tokens_per_second: float

    def __post_init__(self) -> None:
        if not 0 < self.tokens_per_second < math.inf:
            raise ValueError("tokens_per_second must be a positive number")

    @property
    def workload(self) -> tuple[str, str, int, str, int]:
        return self.card, self.model.lower(), self.world_size, self.fast_path, self.batch_size


@dataclass(frozen=True)
class ImportedBaseline:
    FOLDER: ClassVar[str] = "imported"
    VERSION: ClassVar[int] = 1

    imported_from: str
    figures: list[ImportedFigure]
