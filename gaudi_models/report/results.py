"""From a case's outcome to its result, for pytest and `check` alike."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from gaudi_models.errors import GaudiModelsError
from gaudi_models.suite.cases.case import Case
from gaudi_models.suite.cases.listed import ListedModel
from gaudi_models.suite.cases.platform import Platform
from gaudi_models.suite.results import Outcome, Result, Status
from gaudi_models.suite.store.known import KnownFailure, apply_known, read_known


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


def repeated_words(gate: str, baselines: str | None, eval_data: str | None, fault: str | None = None) -> list[str]:
    """Returns those of a run's options that pytest and triage need for one case of this gate."""
    given = {
        "--baselines": baselines,
        "--plant": fault,
        "--eval-data": gate in ("lm-eval", "segmentation") and eval_data,
    }
    return [word for flag, value in given.items() if value for word in (flag, value)]


def case_result(
    case: Case, gate: str, outcome: Outcome, platform: Platform, known: Declarations, words: Sequence[str]
) -> Result:
    """Applies the known failures. `words` are the options that the commands to go on with must repeat."""
    device = case.device(platform.device)
    declared = replace(case, size=None) if outcome.evidence.gate else case  # An earlier gate knows no size.
    outcome = apply_known(known.failures, outcome, declared.id, gate, platform.engine.name, device, known.reports)
    result = replace(Result.of(case.id, gate, outcome, case), engine=platform.engine.name, device=device)
    if outcome.status in (Status.PASS, Status.NOT_RUN):
        return result
    rerun = f"pytest --gate {gate} {platform.selector(case, words)}"
    triage = platform.triage_command(case, [*words, "--gate", gate] if gate == "throughput" else words)
    return replace(result, rerun=rerun, triage=triage)


def unopened_result(model: ListedModel, cause: str) -> Result:
    """Stands for all the cases of a listed model, so that the run cannot pass without it."""
    outcome = Outcome(Status.ERROR, f"{model.asked.label} ({model.place}): {cause}")
    return replace(Result.of(model.asked.label, "outputs", outcome), engine=model.platform.engine.name)
