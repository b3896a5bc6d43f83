"""How a case ended."""

import enum
from collections.abc import Iterable
from dataclasses import dataclass, field

from gaudi_models.errors import GaudiModelsError, without_secrets
from gaudi_models.files import printable
from gaudi_models.suite.evidence import Evidence


class Status(enum.Enum):
    PASS = "pass"
    REGRESSION = "REGRESSION"
    ERROR = "could not run"  # something should have worked and did not: a dead rank, a missing baseline
    INCONCLUSIVE = "inconclusive"  # timed on a noisy machine
    UNAVAILABLE = "left out"  # no network or no data
    NOT_RUN = "not run"  # this host or this checkpoint cannot serve the case
    KNOWN = "known failure"
    UNEXPECTED_PASS = "UNEXPECTED PASS"  # of a known failure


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
