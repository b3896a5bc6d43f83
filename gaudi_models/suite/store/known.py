"""Known failures: declared with a reason, excused while they fail as they were seen to, and red once they pass."""

import shlex
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal

from pydantic import ConfigDict

from gaudi_models.base.distance import NOT_FINITE
from gaudi_models.base.files import locked
from gaudi_models.base.records import read_record, write_record
from gaudi_models.engines.protocol import NATIVE
from gaudi_models.errors import GaudiModelsError
from gaudi_models.suite.cases.case import is_case_id
from gaudi_models.suite.evidence import FP8, GRADIENTS, LOSS, NUMBERS, Evidence
from gaudi_models.suite.results import Outcome, Status
from gaudi_models.suite.store.seen import Fault, faults_in

_FILE, _FORMAT, _VERSION = "known_failures.json", "gaudi-models/known_failures", 2
_FIRST_FILE, _FIRST_FORMAT, _FIRST_VERSION = "first_seen.json", "gaudi-models/first_seen", 1
# The other symptoms that one cause gives.
_BRINGS = {FP8: (NUMBERS,), LOSS: (GRADIENTS,), GRADIENTS: (LOSS,)}


@dataclass(frozen=True)
class KnownFailure:
    __pydantic_config__ = ConfigDict(extra="forbid")  # a misspelt key would widen what is excused

    cases: str  # an id, or a pattern with * and ?
    reason: str
    gate: Literal["outputs", "lm-eval", "throughput", "cost", "training", "segmentation"] = "outputs"
    engine: str = NATIVE
    device: Literal["", "cpu", "cuda", "hpu", "hpu-emulated"] = ""  # empty: any
    shows: str = ""  # words of the finding that is meant
    seen: dict[str, list[Fault]] = field(default_factory=dict)  # by case

    def covers(self, case_id: str, gate: str, engine: str, device: str) -> bool:
        in_scope = (gate, engine) == (self.gate, self.engine) and self.device in ("", device)
        return in_scope and fnmatchcase(case_id, self.cases)

    @property
    def names_no_case(self) -> bool:
        """A pattern gets the benefit of the doubt."""
        return not (set(self.cases) & set("*?[") or is_case_id(self.cases.partition("-rows")[0]))

    def named_in(self, faults: list[Fault]) -> list[Fault]:
        """The first fault that shows the words, and those that it brings."""
        if cause := next((each for each in faults if each.shows(self.shows)), None):
            brought = _BRINGS.get(cause.symptom, ())
            return [cause, *(each for each in faults if each.symptom in brought and each.size < NOT_FINITE)]
        return []

    def __str__(self) -> str:
        scope = [self.gate, self.engine, self.device or "any device"]
        if self.shows:
            scope.append(f"showing {self.shows!r}")
        if self.seen:
            scope.append(f"as seen in {len(self.seen)} of its cases")
        return f"known failure {self.cases} ({', '.join(scope)}): {self.reason}"


def apply_known(
    failures: Iterable[KnownFailure],
    outcome: Outcome,
    case_id: str,
    gate: str,
    engine: str,
    device: str,
    reports: Path | None = None,
) -> Outcome:
    """A case's outcome, given all that is declared. `reports` keeps what was first seen of a failure with no size."""
    gates = {gate, outcome.evidence.gate or gate}
    declared = [each for each in failures if any(each.covers(case_id, one, engine, device) for one in gates)]
    if declared and outcome.status is Status.PASS:
        advice = f"gaudi-models baselines known remove {shlex.quote(declared[0].cases)}"
        summary = f"passes, and is declared a known failure ({declared[0].reason}); if it is mended, run: {advice}"
        return replace(outcome, status=Status.UNEXPECTED_PASS, summary=summary)
    if not declared or outcome.status is not Status.REGRESSION:
        return outcome
    faults = faults_in(outcome.evidence, outcome.summary)
    # The summary is about to change, and `known add` reads the findings from the report.
    evidence = replace(outcome.evidence, findings={each.symptom: each.words for each in faults})
    outcome, difference = replace(outcome, evidence=evidence), _difference(declared, case_id, faults, evidence)
    if not difference and reports and any(case_id not in each.seen for each in declared):
        try:
            declared = _as_first_seen(declared, case_id, device, faults, reports / _FIRST_FILE)
        except GaudiModelsError as error:
            return replace(outcome, status=Status.ERROR, summary=f"cannot tell if this is the known failure: {error}")
        difference = _difference(declared, case_id, faults, evidence)
    reasons = "; ".join(dict.fromkeys(each.reason for each in declared))
    if difference:
        return replace(outcome, summary=f"{outcome.summary}; not the known failure ({reasons}): {difference}")
    return replace(outcome, status=Status.KNOWN, summary=f"{reasons}: {outcome.summary}")


def _difference(declared: list[KnownFailure], case_id: str, faults: list[Fault], evidence: Evidence) -> str | None:
    """Every fault needs a declaration that excuses it."""
    for fault in faults:
        seen = [then for each in declared for then in each.seen.get(case_id, ()) if then.symptom == fault.symptom]
        objections = [fault.differs_from(then) for then in seen]
        # What was seen binds: a wider declaration beside it does not lift its size.
        if not seen and any(fault in each.named_in(faults) for each in declared if case_id not in each.seen):
            objections = [fault.garbage(evidence.accuracy)]
        if all(objections):
            words = f" ({fault.words})" if fault.words and fault is not faults[0] else ""
            return objections[0] if objections else f"it shows {fault}{words}, which is not declared"
    return None


def _as_first_seen(
    declared: list[KnownFailure], case_id: str, device: str, faults: list[Fault], path: Path
) -> list[KnownFailure]:
    """Kept beside the reports, since a run must not change the baselines that it is judged by."""
    with locked(path):
        kept = read_record(path, _KnownFailures, _FIRST_FORMAT, _FIRST_VERSION).failures if path.exists() else []
        count, sized = len(kept), []
        for each in declared:
            first = replace(each, cases=case_id, device=device, seen={})  # type: ignore[arg-type]
            if case_id in each.seen:
                sized.append(each)
            elif earlier := [one for one in kept if replace(one, seen={}) == first]:
                sized.append(earlier[0])
            elif named := each.named_in(faults):
                sized.append(replace(first, seen={case_id: named}))
                kept.append(sized[-1])
        if len(kept) > count:
            write_record(path, _KnownFailures(kept), _FIRST_FORMAT, _FIRST_VERSION)
    return sized


@dataclass(frozen=True)
class _KnownFailures:
    failures: list[KnownFailure]


def read_known(baselines: Path) -> list[KnownFailure]:
    path, migrations = baselines / _FILE, {1: dict}  # version 1 only lacks `seen`
    return read_record(path, _KnownFailures, _FORMAT, _VERSION, migrations).failures if path.exists() else []


def write_known(baselines: Path, failures: list[KnownFailure]) -> Path:
    write_record(baselines / _FILE, _KnownFailures(failures), _FORMAT, _VERSION)
    return baselines / _FILE


def change_known(baselines: Path, change: Callable[[list[KnownFailure]], list[KnownFailure]]) -> Path:
    """Safe beside another change."""
    with locked(baselines / _FILE):
        return write_known(baselines, change(read_known(baselines)))
