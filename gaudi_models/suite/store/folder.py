"""The baselines folder."""

import hashlib
import json
import re
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from gaudi_models.base.files import locked
from gaudi_models.base.records import is_record, read_record, write_record
from gaudi_models.errors import GaudiModelsError
from gaudi_models.inputs.checkpoint import Checkpoint
from gaudi_models.inputs.fingerprint import is_partial
from gaudi_models.inputs.measurements import Measurements
from gaudi_models.suite.samples.specs import is_custom
from gaudi_models.suite.store.formats import (
    CostBaseline,
    OutputBaseline,
    ScoreBaseline,
    TrainingBaseline,
    VariantBaseline,
)
from gaudi_models.suite.store.thresholds import ImportedBaseline, ThroughputBaseline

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

SHIPPED = Path(__file__).parents[2] / "baselines"  # In a checkout, it is a link to the repository's own.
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
    def __init__(self, folder: Path, beneath: Path | None = None) -> None:
        """A checkpoint's baseline that `folder` lacks is read from `beneath`, which is never written."""
        self.folder, self._beneath = folder, beneath

    def path(self, kind: type[Baseline], name: str) -> Path:
        return self.folder / kind.FOLDER / f"{name}.json"

    def locked(self) -> AbstractContextManager[None]:
        """Around reading, changing and writing its files. Where a baseline goes depends on its neighbours."""
        return locked(self.folder / "baselines")

    def read(self, kind: type[Baseline], name: str) -> Baseline | None:
        paths = filter(Path.exists, (each / f"{name}.json" for each in self._folders(kind)))
        path, migrations = next(paths, None), getattr(kind, "MIGRATIONS", None)
        return read_record(path, kind, _format(kind), kind.VERSION, migrations) if path else None

    def write(self, name: str, baseline: Baseline) -> Path:
        kind = type(baseline)
        with self.locked():
            if _is_foreign(path := self.path(kind, name), kind):
                raise GaudiModelsError(f"{path} is not a {_format(kind)} file, so it is not replaced; move it away")
            write_record(path, baseline, _format(kind), kind.VERSION)
        return path

    def keep(self, name: str, baseline: Baseline) -> Path:
        """Writes a checkpoint's baseline. Custom checkpoints can share a name, so each replaces only its own."""
        fingerprint = fingerprint_of(baseline)
        with self.locked():
            taken = self.namesakes(type(baseline), name) if is_custom(name) else {}
            if own := [each for each, stored in taken.items() if fingerprint_of(stored) == fingerprint]:
                return self.write(own[0], baseline)
            suffix = hashlib.sha256(fingerprint.encode()).hexdigest()[:8]
            return self.write(f"{name}.{suffix}" if name in taken else name, baseline)

    def names(self, kind: type[Baseline]) -> list[str]:
        return sorted({path.stem for each in self._folders(kind) for path in each.glob("*.json")})

    def all(self, kind: type[Baseline]) -> dict[str, Baseline]:
        return self._read_each(kind, self.names(kind))

    def namesakes(self, kind: type[Baseline], name: str) -> dict[str, Baseline]:
        """What was kept under this name, whichever checkpoint it is of."""
        first = self.read(kind, name)
        later = self._read_each(kind, [each for each in self.names(kind) if each.startswith(f"{name}.")])
        return ({name: first} if first else {}) | later

    def find(self, kind: type[Baseline], checkpoint: Checkpoint, name: str = "") -> Baseline | None:
        """By content, so that a folder of weights finds the baseline that was recorded under its hub name."""
        candidates = (self.namesakes(kind, name) if name else self.all(kind)).values()
        matching = [each for each in candidates if checkpoint.matches(fingerprint_of(each))]
        return min(matching, key=lambda each: is_partial(fingerprint_of(each)), default=None)

    def _folders(self, kind: type[Baseline]) -> list[Path]:
        beneath = self._beneath if kind in CHECKPOINT_KINDS else None
        return [each / kind.FOLDER for each in (self.folder, beneath) if each]

    def _read_each(self, kind: type[Baseline], names: list[str]) -> dict[str, Baseline]:
        found: dict[str, Baseline] = {}
        for name in names:
            try:
                if baseline := self.read(kind, name):
                    found[name] = baseline
            except GaudiModelsError:
                if not _is_foreign(self.path(kind, name), kind):
                    raise
        return found


@dataclass(frozen=True)
class Thresholds:
    """Where a gate finds the earlier speed or cost that it holds a case to."""

    store: BaselineStore | None
    record_in: BaselineStore | None = None  # If set, the figures are stored there, and not judged by earlier ones.
    missing: str = ""  # It says how to store them. If it is empty, none are needed.


def _format(kind: Any) -> str:
    return f"gaudi-models/{kind.FOLDER}"


def _is_foreign(path: Path, kind: Any) -> bool:
    """An empty or damaged baseline is ours, and recording mends it."""
    return path.is_file() and path.stat().st_size > 0 and not is_record(path, _format(kind))


def fingerprint_of(baseline: Any) -> str:
    """For one of the `CHECKPOINT_KINDS`."""
    return (baseline if isinstance(baseline, Measurements) else baseline.origin).fingerprint


def spec_of(name: str) -> str:
    """The checkpoint that a case id, or a reference's name, starts with."""
    return "-".join(name.split("-")[:2])


def machine_name(device: str, software: dict[str, str]) -> str:
    """Throughput thresholds hold for one device and one set of software versions."""
    digest = hashlib.sha256(json.dumps([device, software], sort_keys=True).encode()).hexdigest()[:8]
    return f"{re.sub(r'[^a-z0-9]+', '_', device.lower()).strip('_')}-{digest}"


def add_thresholds(store: BaselineStore, machine: str, new: ThroughputBaseline) -> Path:
    """The machine's other cases keep their thresholds."""
    with store.locked():
        merged = store.read(ThroughputBaseline, machine) or replace(new, cases={})
        for case_id, thresholds in new.cases.items():
            merged = merged.with_case(case_id, thresholds)
        return store.write(machine, merged)
