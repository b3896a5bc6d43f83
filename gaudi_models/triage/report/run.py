"""The record of one run, and its file."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from gaudi_models.records import read_record, write_record
from gaudi_models.suite.case import Case
from gaudi_models.suite.evidence import Evidence
from gaudi_models.suite.outcome import Outcome, Status, exit_status
from gaudi_models.triage.locate.location import Location

FILE = "run.json"
RED = (Status.REGRESSION, Status.UNEXPECTED_PASS)
_FORMAT, _VERSION = "gaudi-models/run", 1

StatusName = Literal[
    "PASS", "REGRESSION", "ERROR", "INCONCLUSIVE", "UNAVAILABLE", "NOT_RUN", "KNOWN", "UNEXPECTED_PASS"
]


@dataclass(frozen=True)
class Result:
    id: str
    gate: str  # or "test", for one that is not a case
    status_name: StatusName
    summary: str
    details: str = ""
    seconds: float = 0.0
    checkpoint: str = ""
    axes: dict[str, str] = field(default_factory=dict)  # the word that each puts in the id, if it puts one
    evidence: Evidence = field(default_factory=Evidence)
    location: Location | None = None
    rerun: str = ""
    triage: str = ""

    @classmethod
    def of(cls, case_id: str, gate: str, outcome: Outcome, case: Case | None = None) -> "Result":
        words = case.words if case else {}
        name: StatusName = outcome.status.name  # type: ignore[assignment]
        checkpoint = case.subject.name if case else ""
        return cls(case_id, gate, name, outcome.summary, outcome.details, 0.0, checkpoint, words, outcome.evidence)

    @property
    def status(self) -> Status:
        return Status[self.status_name]

    @property
    def key(self) -> tuple[str, str]:
        return self.gate, self.id

    @property
    def name(self) -> str:
        return self.id if self.gate in ("outputs", "test") else f"{self.id} ({self.gate})"


@dataclass(frozen=True)
class Run:
    started: str  # ISO 8601, in UTC
    seconds: float
    device: str
    engine: str
    software: dict[str, str]
    results: list[Result]
    commit: str = ""
    plant: str = ""
    interrupted: bool = False
    shard: str = ""  # K/N, if this is one runner's part

    @property
    def setting(self) -> dict[str, object]:
        """What the parts of one run have in common."""
        return {"device": self.device, "engine": self.engine, "commit": self.commit, "planted fault": self.plant}

    @property
    def hardware(self) -> list[str]:
        return sorted({result.evidence.device for result in self.results} - {""})

    @property
    def verdict(self) -> str:
        # Where leaving a case out fails the run, it is recorded as an error.
        statuses = (each.status for each in self.results if each.status is not Status.UNAVAILABLE)
        status = exit_status(statuses)
        return "failed" if status == 1 else "interrupted" if self.interrupted else "incomplete" if status else "passed"

    @property
    def title(self) -> str:
        return (
            f"{self.engine} on {self.device}"
            + (f", with the planted fault {self.plant}" if self.plant else "")
            + f", shard {self.shard}" * bool(self.shard)
        )


def read_run(path: Path) -> Run:
    """`path` is the file, or a report's folder."""
    return read_record(path / FILE if path.is_dir() else path, Run, _FORMAT, _VERSION)


def write_run(path: Path, run: Run) -> None:
    write_record(path, run, _FORMAT, _VERSION)
