"""Where a run's references come from: the baselines folder, or transformers on the spot."""

import shlex
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock

from gaudi_models.checkpoint import Checkpoint
from gaudi_models.errors import GaudiModelsError, first_line
from gaudi_models.suite.baseline import OutputBaseline
from gaudi_models.suite.gates.scores import ScoreBaseline
from gaudi_models.suite.selection import EVAL_TASKS, recorded_rows
from gaudi_models.suite.store import BaselineStore, Reference
from gaudi_models.suite.subjects import Subject
from gaudi_models.suite.workloads import WORKLOADS


def record_command(subject: Subject) -> str:
    if subject.tier == "custom":
        return f"gaudi-models baselines record --model {shlex.quote(subject.source)}"
    return f"make baselines TIER={subject.tier} ONLY={subject.name}"


def record_outputs(subject: Subject, checkpoint: Checkpoint, workloads: Sequence[str] = ()) -> OutputBaseline:
    from gaudi_models.suite.reference import outputs

    usual = [name for name in WORKLOADS if (subject.tier, name) != ("small", "long")]
    return outputs.record_outputs(subject, checkpoint, workloads or usual)


def record_scores(subject: Subject, checkpoint: Checkpoint, data_folder: str | None) -> ScoreBaseline:
    from gaudi_models.suite.reference import scores

    return scores.record_scores(subject, checkpoint, list(EVAL_TASKS), recorded_rows(subject), data_folder)


class References:
    """References made during the run go to `scratch`, which the workers of one run share."""

    def __init__(
        self, stored: BaselineStore | None, scratch: Path, update: bool, workloads: Sequence[str] = ()
    ) -> None:
        self._stored, self._fresh = stored, BaselineStore(scratch)
        self._update, self._workloads = update, workloads
        self._known: dict[tuple[type, Subject], Any] = {}

    def outputs(self, subject: Subject, checkpoint: Checkpoint) -> OutputBaseline:
        return self._get(
            OutputBaseline, subject, checkpoint, lambda: record_outputs(subject, checkpoint, self._workloads)
        )

    def scores(self, subject: Subject, checkpoint: Checkpoint, data_folder: str | None) -> ScoreBaseline:
        return self._get(ScoreBaseline, subject, checkpoint, lambda: record_scores(subject, checkpoint, data_folder))

    def require(self, kind: type[Reference], subject: Subject) -> None:
        """Cheap, so that a missing baseline is reported before gigabytes are fetched."""
        if self._stored and not self._update and subject.tier != "custom":
            path = self._stored.path(kind, subject.name)
            if not path.exists():
                raise GaudiModelsError(f"the baseline {path} is missing; record it with: {record_command(subject)}")

    def _get(
        self, kind: type[Reference], subject: Subject, checkpoint: Checkpoint, record: Callable[[], Reference]
    ) -> Reference:
        if (kind, subject) not in self._known:
            self._known[kind, subject] = self._read(kind, subject, checkpoint) or self._make(kind, subject, record)
        return self._known[kind, subject]

    def _read(self, kind: type[Reference], subject: Subject, checkpoint: Checkpoint) -> Reference | None:
        if self._update or not self._stored:
            return None
        if subject.tier == "custom":
            return self._stored.find(kind, checkpoint.fingerprint())
        self.require(kind, subject)
        baseline = self._stored.read(kind, subject.name)
        if baseline and baseline.origin.fingerprint != checkpoint.fingerprint():
            raise GaudiModelsError(
                f"{self._stored.path(kind, subject.name)} was recorded from other weights or another config than "
                f"{checkpoint.folder} holds; if that is intended, run: {record_command(subject)}"
            )
        return baseline

    def _make(self, kind: type[Reference], subject: Subject, record: Callable[[], Reference]) -> Reference:
        with FileLock(self._fresh.folder / f"{kind.FOLDER}-{subject.name}.lock"):
            baseline = self._fresh.read(kind, subject.name)
            if baseline is None:
                try:
                    baseline = record()
                except GaudiModelsError:
                    raise
                except Exception as error:  # whatever fails in transformers is no regression of ours
                    raise GaudiModelsError(f"the reference cannot run {subject.name}: {first_line(error)}") from error
                self._fresh.write(subject.name, baseline)
        return baseline
