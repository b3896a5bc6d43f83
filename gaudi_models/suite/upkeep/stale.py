"""Entries that no case can use any more."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gaudi_models.errors import GaudiModelsError
from gaudi_models.inputs.fingerprint import same_checkpoint
from gaudi_models.inputs.measurements import Measurements
from gaudi_models.suite.cases.case import is_case_id
from gaudi_models.suite.samples.specs import NAMED, TINY, is_built, is_custom
from gaudi_models.suite.store.folder import CHECKPOINT_KINDS, BaselineStore, fingerprint_of, spec_of
from gaudi_models.suite.store.formats import CostBaseline, OutputBaseline, VariantBaseline
from gaudi_models.suite.store.known import change_known, read_known
from gaudi_models.suite.store.thresholds import ThroughputBaseline


@dataclass(frozen=True)
class Stale:
    folder: str  # of its kind, or "known"
    name: str
    why: str
    case: str = ""  # of a throughput file

    def __str__(self) -> str:
        return f"{self.folder}/{self.name}{f', {self.case}' if self.case else ''}: {self.why}"


def find_stale(store: BaselineStore) -> list[Stale]:
    """Nothing is downloaded. What is of a custom checkpoint is never stale, since only its owner can tell."""
    outputs = {name: baseline.origin.fingerprint for name, baseline in store.all(OutputBaseline).items()}
    stale = [each for kind in CHECKPOINT_KINDS for each in _references(store, kind)]
    for machine, thresholds in store.all(ThroughputBaseline).items():
        for key, each in thresholds.cases.items():
            checkpoint = spec_of(key)
            current = _tiny_fingerprint(checkpoint) or outputs.get(checkpoint, each.fingerprint)
            if not is_case_id(key.partition(".")[0]):
                stale.append(Stale(ThroughputBaseline.FOLDER, machine, "there is no such case", key))
            elif not is_custom(key) and not same_checkpoint(current, each.fingerprint, weights_only=True):
                stale.append(Stale(ThroughputBaseline.FOLDER, machine, "it was timed on other weights", key))
    unknown = dict.fromkeys(each.cases for each in read_known(store.folder) if each.names_no_case)
    return stale + [Stale("known", name, "there is no such case") for name in unknown]


def prune(store: BaselineStore) -> list[Stale]:
    """Returns what it removed."""
    with store.locked():
        stale = find_stale(store)
        for each in stale:
            _prune(store, each)
    return stale


def _prune(store: BaselineStore, stale: Stale) -> None:
    if stale.folder == "known":
        change_known(store.folder, lambda declared: [each for each in declared if each.cases != stale.name])
    elif stale.case and (thresholds := store.read(ThroughputBaseline, stale.name)) and len(thresholds.cases) > 1:
        kept = {case_id: value for case_id, value in thresholds.cases.items() if case_id != stale.case}
        store.write(stale.name, replace(thresholds, cases=kept))
    else:
        _remove(store.folder / stale.folder / f"{stale.name}.json")


def _references(store: BaselineStore, kind: Any) -> Iterator[Stale]:
    """Only a baseline of a checkpoint that the suite builds, under a name that the suite could have given it."""
    for name, baseline in store.all(kind).items():
        provenance = (baseline if kind is Measurements else baseline.origin).checkpoint
        shape = r"(\w+)-\w+" + (r"(-\w+)+" if kind in (VariantBaseline, CostBaseline) else "")
        if not (is_built(provenance) and (found := re.fullmatch(shape, name)) and found[1] in TINY):
            continue
        if spec_of(name) not in NAMED and not is_custom(name):
            yield Stale(kind.FOLDER, name, "the suite has no such checkpoint")
        elif (tiny := _tiny_fingerprint(spec_of(name))) and not same_checkpoint(tiny, fingerprint_of(baseline)):
            yield Stale(kind.FOLDER, name, "it was recorded from other weights")


def _tiny_fingerprint(name: str) -> str | None:
    spec = NAMED.get(name)
    return spec.files().fingerprint() if spec and spec.tier == "tiny" else None


def _remove(path: Path) -> None:
    try:
        path.unlink()
    except OSError as error:
        raise GaudiModelsError(f"cannot remove {path}: {error.strerror}") from error
