"""Known failures: declared with a reason, excused while they fail, and red once they pass."""

import shlex
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal

from pydantic import ConfigDict

from gaudi_models.engines.protocol import NATIVE
from gaudi_models.files import locked
from gaudi_models.records import read_record, write_record
from gaudi_models.suite.case import is_case_id
from gaudi_models.suite.outcome import Outcome, Status

_FILE, _FORMAT, _VERSION = "known_failures.json", "gaudi-models/known_failures", 1


@dataclass(frozen=True)
class KnownFailure:
    __pydantic_config__ = ConfigDict(extra="forbid")  # a misspelt key would widen what is excused

    cases: str  # an id, or a pattern with * and ?
    reason: str
    gate: Literal["outputs", "lm-eval", "throughput", "cost", "training", "segmentation"] = "outputs"
    engine: str = NATIVE
    device: Literal["", "cpu", "cuda", "hpu", "hpu-emulated"] = ""  # empty: any
    shows: str = ""  # words that the verdict must hold, so that another fault cannot hide behind this one

    def covers(self, case_id: str, gate: str, engine: str, device: str) -> bool:
        in_scope = (gate, engine) == (self.gate, self.engine) and self.device in ("", device)
        return in_scope and fnmatchcase(case_id, self.cases)

    @property
    def names_no_case(self) -> bool:
        """A pattern gets the benefit of the doubt."""
        return not (set(self.cases) & set("*?[") or is_case_id(self.cases.partition("-rows")[0]))

    def applied_to(self, outcome: Outcome) -> Outcome:
        if outcome.status is Status.PASS:
            advice = f"gaudi-models baselines known remove {shlex.quote(self.cases)}"
            summary = f"passes, and is declared a known failure ({self.reason}); if it is mended, run: {advice}"
            return replace(outcome, status=Status.UNEXPECTED_PASS, summary=summary)
        if outcome.status is Status.REGRESSION and self.shows in outcome.summary:
            return replace(outcome, status=Status.KNOWN, summary=f"{self.reason}: {outcome.summary}")
        return outcome


def apply_known(
    failures: Iterable[KnownFailure], outcome: Outcome, case_id: str, gate: str, engine: str, device: str
) -> Outcome:
    """A case's outcome, given all that is declared."""
    verdicts = [known.applied_to(outcome) for known in failures if known.covers(case_id, gate, engine, device)]
    return next((verdict for verdict in verdicts if verdict is not outcome), outcome)


@dataclass(frozen=True)
class _KnownFailures:
    failures: list[KnownFailure]


def read_known(baselines: Path) -> list[KnownFailure]:
    path = baselines / _FILE
    return read_record(path, _KnownFailures, _FORMAT, _VERSION).failures if path.exists() else []


def write_known(baselines: Path, failures: list[KnownFailure]) -> Path:
    write_record(baselines / _FILE, _KnownFailures(failures), _FORMAT, _VERSION)
    return baselines / _FILE


def change_known(baselines: Path, change: Callable[[list[KnownFailure]], list[KnownFailure]]) -> Path:
    """Safe beside another change."""
    with locked(baselines / _FILE):
        return write_known(baselines, change(read_known(baselines)))
