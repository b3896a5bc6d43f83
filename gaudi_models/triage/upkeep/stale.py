"""Entries that no case can use any more."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gaudi_models.errors import GaudiModelsError
from gaudi_models.fingerprint import same_checkpoint
from gaudi_models.quant.measurements import Measurements
from gaudi_models.suite.baseline import OutputBaseline
from gaudi_models.suite.case import is_case_id
from gaudi_models.suite.gates.throughput import ThroughputBaseline
from gaudi_models.suite.known import read_known, write_known
from gaudi_models.suite.store import CHECKPOINT_KINDS, BaselineStore, subject_of
from gaudi_models.suite.subjects import NAMED


@dataclass(frozen=True)
class Stale:
    folder: str  # of its kind, or "known"
    name: str
    why: str
    case: str = ""  # of a throughput file

    def __str__(self) -> str:
        return f"{self.folder}/{self.name}{f', {self.case}' if self.case else ''}: {self.why}"


def find_stale(store: BaselineStore) -> list[Stale]:
    """Nothing is downloaded. A custom checkpoint's reference is never stale, since only its owner can tell."""
    outputs = {name: baseline.origin.fingerprint for name, baseline in store.all(OutputBaseline).items()}
    stale = [each for kind in CHECKPOINT_KINDS for each in _references(store, kind)]
    for machine, thresholds in store.all(ThroughputBaseline).items():
        for case_id, each in thresholds.cases.items():
            checkpoint = subject_of(case_id)
            if not is_case_id(case_id):
                stale.append(Stale(ThroughputBaseline.FOLDER, machine, "there is no such case", case_id))
            elif not same_checkpoint(
                _tiny_fingerprint(checkpoint) or outputs.get(checkpoint, each.fingerprint), each.fingerprint, True
            ):
                stale.append(Stale(ThroughputBaseline.FOLDER, machine, "it was timed on other weights", case_id))
    unknown = dict.fromkeys(each.cases for each in read_known(store.folder) if each.names_no_case)
    return stale + [Stale("known", name, "there is no such case") for name in unknown]


def prune(store: BaselineStore, stale: list[Stale]) -> None:
    for each in stale:
        if each.folder == "known":
            write_known(store.folder, [known for known in read_known(store.folder) if known.cases != each.name])
        elif each.case and (thresholds := store.read(ThroughputBaseline, each.name)) and len(thresholds.cases) > 1:
            kept = {case_id: value for case_id, value in thresholds.cases.items() if case_id != each.case}
            store.write(each.name, replace(thresholds, cases=kept))
        else:
            _remove(store.folder / each.folder / f"{each.name}.json")


def _references(store: BaselineStore, kind: Any) -> Iterator[Stale]:
    for name, baseline in store.all(kind).items():
        if subject_of(name) not in NAMED and "-custom" not in name:
            yield Stale(kind.FOLDER, name, "the suite has no such checkpoint")
        elif (tiny := _tiny_fingerprint(subject_of(name))) and not same_checkpoint(
            tiny, baseline.fingerprint if kind is Measurements else baseline.origin.fingerprint
        ):
            yield Stale(kind.FOLDER, name, "it was recorded from other weights")


def _tiny_fingerprint(name: str) -> str | None:
    subject = NAMED.get(name)
    return subject.files().fingerprint() if subject and subject.tier == "tiny" else None


def _remove(path: Path) -> None:
    try:
        path.unlink()
    except OSError as error:
        raise GaudiModelsError(f"cannot remove {path}: {error.strerror}") from error
