"""How a case ended, its entry in a report, and the record of a whole run."""

import enum
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from gaudi_models.base.files import printable
from gaudi_models.engines.registry import SERVER
from gaudi_models.errors import UNFINISHED, GaudiModelsError, without_secrets
from gaudi_models.suite.cases.case import Case
from gaudi_models.suite.evidence import Evidence, Location


class Status(enum.Enum):
    PASS = "pass"
    REGRESSION = "REGRESSION"
    ERROR = "could not run"  # something should have worked and did not: a dead rank, a missing baseline
    INCONCLUSIVE = "inconclusive"  # timed on a noisy machine
    UNAVAILABLE = "left out"  # no network or no data
    NOT_RUN = "not run"  # this host or this checkpoint cannot serve the case
    KNOWN = "known failure"
    UNEXPECTED_PASS = "UNEXPECTED PASS"  # of a known failure


RED = (Status.REGRESSION, Status.UNEXPECTED_PASS)
TROUBLED = (Status.ERROR, Status.INCONCLUSIVE)
OVER_BUDGET, CUT_SHORT = "left out to end within --budget", "cut short to end within --budget"


class NotRun(GaudiModelsError):
    """Ends a case as not run: it is listed, and fails nothing."""


@dataclass(frozen=True)
class Outcome:
    status: Status
    summary: str  # one line
    details: str = ""
    evidence: Evidence = field(default_factory=Evidence)

    def __post_init__(self) -> None:
        for name in ("summary", "details"):  # they quote models, servers and logs, and go to terminals and reports
            object.__setattr__(self, name, printable(without_secrets(getattr(self, name))))


def exit_status(statuses: Iterable[Status]) -> int:
    """0: checked and right. 1: a regression, which nothing else may hide. 2: could not tell."""
    found = set(statuses) - {Status.NOT_RUN}
    if found & {Status.REGRESSION, Status.UNEXPECTED_PASS}:
        return 1
    return 0 if found and found <= {Status.PASS, Status.KNOWN} else 2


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
    test: str = ""  # pytest's id
    fingerprint: str = ""  # of the checkpoint
    engine: str = ""  # The models of one run may differ in their engine and device.
    device: str = ""

    @classmethod
    def of(cls, case_id: str, gate: str, outcome: Outcome, case: Case | None = None) -> "Result":
        words = case.words if case else {}
        name: StatusName = outcome.status.name  # type: ignore[assignment]
        checkpoint = case.spec.name if case else ""
        return cls(case_id, gate, name, outcome.summary, outcome.details, 0.0, checkpoint, words, outcome.evidence)

    @property
    def status(self) -> Status:
        return Status[self.status_name]

    @property
    def judged(self) -> bool:
        return self.status in (Status.PASS, Status.KNOWN, *RED)

    @property
    def proposes(self) -> bool:
        """Whether its outputs were right, and its speed had no threshold yet."""
        return bool(self.evidence.speed and self.evidence.speed.proposed)

    @property
    def is_case(self) -> bool:
        return self.gate not in ("test", "contract")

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
    interrupted: bool = False  # or still running
    shard: str = ""  # K/N, if this is one runner's part
    unreached: int = 0  # tests that were selected and have no result
    troubles: list[str] = field(default_factory=list)  # of the whole run, such as a lost card
    inputs: dict[str, str] = field(default_factory=dict)  # digests of what the verdicts depend on
    resumed_from: str = ""  # when the first run started whose verdicts this one took over
    deployment: str = ""  # It tells one server from another.

    @property
    def setting(self) -> dict[str, object]:
        """What the parts of one run have in common."""
        return {"device": self.device, "engine": self.engine, "commit": self.commit, "planted fault": self.plant}

    @property
    def hardware(self) -> list[str]:
        return sorted({result.evidence.device for result in self.results} - {""})

    @property
    def problems(self) -> list[str]:
        """Why the run as a whole cannot pass, whatever its results."""
        problems = [UNFINISHED] if self.interrupted else []
        # This package's own tests say nothing of a model, so they cannot stand in for its cases.
        cases = [each for each in self.results if each.is_case]
        if not any(each.judged or each.proposes for each in cases or self.results):
            problems.append("Nothing was judged, so the run cannot pass.")
        return problems + self.troubles

    @property
    def exit_status(self) -> int:
        # Where leaving a case out fails the run, it is recorded as an error.
        statuses = (Status.PASS if each.proposes else each.status for each in self.results)
        status = exit_status(each for each in statuses if each is not Status.UNAVAILABLE)
        return status or (2 if self.problems else 0)

    @property
    def verdict(self) -> str:
        return ("passed", "failed", "interrupted" if self.interrupted else "incomplete")[self.exit_status]

    @property
    def title(self) -> str:
        where = f"on {self.device}" + (f", {self.deployment}" if self.deployment else "")
        # The client of a running server is always on the CPU, which says nothing.
        words = [self.deployment if self.engine == SERVER and self.deployment else f"{self.engine} {where}"]
        words = words if self.engine else ["a run that did not start"]
        if self.plant:
            words.append(f"with the planted fault {self.plant}")
        if self.shard:
            words.append(f"shard {self.shard}")
        if any(each.proposes for each in self.results):
            words.append("with speed not yet judged")
        return ", ".join(words)
