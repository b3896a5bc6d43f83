"""The baselines folder."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any, TypeVar

from gaudi_models.fingerprint import same_checkpoint
from gaudi_models.quant.measurements import Measurements
from gaudi_models.records import read_record, write_record
from gaudi_models.suite.baseline import OutputBaseline, VariantBaseline
from gaudi_models.suite.gates.cost import CostBaseline
from gaudi_models.suite.gates.imported import ImportedBaseline
from gaudi_models.suite.gates.scores import ScoreBaseline
from gaudi_models.suite.gates.throughput import ThroughputBaseline
from gaudi_models.suite.gates.training import TrainingBaseline

Baseline = TypeVar(
    "Baseline",
    OutputBaseline,
    ScoreBaseline,
    ThroughputBaseline,
    ImportedBaseline,
    VariantBaseline,
    Measurements,
    CostBaseline,
    TrainingBaseline,
)
Reference = TypeVar("Reference", OutputBaseline, ScoreBaseline, TrainingBaseline)

# Those that are named after a checkpoint, and hold its fingerprint.
CHECKPOINT_KINDS: tuple[Any, ...] = (
    OutputBaseline,
    ScoreBaseline,
    Measurements,
    VariantBaseline,
    CostBaseline,
    TrainingBaseline,
)


class BaselineStore:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, kind: type[Baseline], name: str) -> Path:
        return self.folder / kind.FOLDER / f"{name}.json"

    def read(self, kind: type[Baseline], name: str) -> Baseline | None:
        path = self.path(kind, name)
        return read_record(path, kind, f"gaudi-models/{kind.FOLDER}", kind.VERSION) if path.exists() else None

    def write(self, name: str, baseline: Baseline) -> Path:
        path = self.path(type(baseline), name)
        write_record(path, baseline, f"gaudi-models/{baseline.FOLDER}", baseline.VERSION)
        return path

    def names(self, kind: type[Baseline]) -> list[str]:
        return sorted(path.stem for path in (self.folder / kind.FOLDER).glob("*.json"))

    def all(self, kind: type[Baseline]) -> dict[str, Baseline]:
        return {name: baseline for name in self.names(kind) if (baseline := self.read(kind, name))}

    def find(self, kind: type[Reference], fingerprint: str) -> Reference | None:
        """By content, so that a folder of weights finds the baseline that was recorded under its hub name."""
        for name in self.names(kind):
            if (baseline := self.read(kind, name)) and same_checkpoint(baseline.origin.fingerprint, fingerprint):
                return baseline
        return None


def subject_of(name: str) -> str:
    """The checkpoint that a case id, or a reference's name, starts with."""
    return "-".join(name.split("-")[:2])


def machine_name(device: str, software: dict[str, str]) -> str:
    """Throughput thresholds hold for one device and one set of software versions."""
    digest = hashlib.sha256(json.dumps([device, software], sort_keys=True).encode()).hexdigest()[:8]
    return f"{re.sub(r'[^a-z0-9]+', '_', device.lower()).strip('_')}-{digest}"
