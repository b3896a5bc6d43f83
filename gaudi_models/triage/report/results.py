"""From a case's outcome to its result, for pytest and `check` alike."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from gaudi_models.errors import GaudiModelsError
from gaudi_models.suite.case import Case
from gaudi_models.suite.known import KnownFailure, apply_known, read_known
from gaudi_models.suite.outcome import Outcome, Status
from gaudi_models.suite.selection import EvalCase
from gaudi_models.suite.target import Target
from gaudi_models.triage.report.run import Result


@dataclass(frozen=True)
class Declarations:
    """The known failures of one run."""

    failures: Sequence[KnownFailure]
    reports: Path | None  # the folder that keeps the history

    @classmethod
    def read(cls, baselines: Path, named: bool, reports: Path | None) -> "Declarations":
        """A folder that the user `named` must be there, or a misspelt one would drop all that it holds."""
        if named and not baselines.is_dir():
            raise GaudiModelsError(f"--baselines: {baselines} is not a folder")
        return cls(tuple(read_known(baselines)), reports)


def case_result(
    each: Case | EvalCase, gate: str, outcome: Outcome, target: Target, known: Declarations, words: Sequence[str]
) -> Result:
    """Applies the known failures. `words` are the options that the commands to go on with must repeat."""
    case = each.case if isinstance(each, EvalCase) else each
    device = case.device(target.device)
    outcome = apply_known(known.failures, outcome, each.id, gate, target.engine.name, device, known.reports)
    result = Result.of(each.id, gate, outcome, case)
    if outcome.status in (Status.PASS, Status.NOT_RUN):
        return result
    rerun = f"pytest --gate {gate} {target.selector(case, words)}"
    triage = target.triage_command(case, each.id, [*words, "--gate", gate] if gate == "throughput" else words)
    return replace(result, rerun=rerun, triage=triage)
