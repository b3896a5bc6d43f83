"""Where a run's references come from: the baselines folder, or transformers on the spot."""

import shlex
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock

from gaudi_models.adapters.files import Adapter
from gaudi_models.checkpoint import Checkpoint
from gaudi_models.errors import GaudiModelsError
from gaudi_models.extras import require_extra
from gaudi_models.quant.measurements import Measurements
from gaudi_models.suite.baseline import OutputBaseline, VariantBaseline
from gaudi_models.suite.gates.scores import ScoreBaseline
from gaudi_models.suite.gates.training import TrainingBaseline
from gaudi_models.suite.outcome import NotRun
from gaudi_models.suite.reference import blamed_on_the_reference
from gaudi_models.suite.selection import EVAL_TASKS, recorded_rows
from gaudi_models.suite.store import Baseline, BaselineStore, Reference
from gaudi_models.suite.subjects import Subject
from gaudi_models.suite.workloads import WORKLOADS

if TYPE_CHECKING:
    from gaudi_models.suite.reference.fp8 import Fp8Rounding


def record_command(subject: Subject) -> str:
    if subject.tier == "custom":
        return f"gaudi-models baselines record --model {shlex.quote(subject.source)}"
    return f"make baselines TIER={subject.tier} ONLY={subject.name}"


def record_outputs(subject: Subject, checkpoint: Checkpoint, workloads: Sequence[str] = ()) -> OutputBaseline:
    from gaudi_models.suite.reference import outputs

    usual = [name for name in WORKLOADS if (subject.tier, name) != ("small", "long")]
    return outputs.record_outputs(subject, checkpoint, workloads or usual)


def record_scores(subject: Subject, checkpoint: Checkpoint, data_folder: str | None) -> ScoreBaseline:
    require_extra("eval", "lm-eval")
    from gaudi_models.suite.reference import scores

    return scores.record_scores(subject, checkpoint, list(EVAL_TASKS), recorded_rows(subject), data_folder)


def record_training(subject: Subject, checkpoint: Checkpoint) -> TrainingBaseline:
    from gaudi_models.suite.reference.training import record_finetune

    return record_finetune(subject, checkpoint)


class References:
    """References made during the run go to `scratch`, which the workers of one run share."""

    def __init__(
        self,
        stored: BaselineStore | None,
        scratch: Path,
        update: bool,
        workloads: Sequence[str] = (),
        computes_missing: bool = False,
    ) -> None:
        self._computes_missing = computes_missing
        self._stored, self._fresh = stored, BaselineStore(scratch)
        self._update, self._workloads = update, workloads
        self._known: dict[tuple[type, Subject | str], Any] = {}

    def outputs(self, subject: Subject, checkpoint: Checkpoint) -> OutputBaseline:
        return self._get(
            OutputBaseline, subject, checkpoint, lambda: record_outputs(subject, checkpoint, self._workloads)
        )

    def scores(self, subject: Subject, checkpoint: Checkpoint, data_folder: str | None) -> ScoreBaseline:
        return self._get(ScoreBaseline, subject, checkpoint, lambda: record_scores(subject, checkpoint, data_folder))

    def training(self, subject: Subject, checkpoint: Checkpoint) -> TrainingBaseline:
        record = partial(record_training, subject, checkpoint)
        if subject.tier == "tiny":
            return self._get(TrainingBaseline, subject, checkpoint, record)
        return self._stored_or_made(TrainingBaseline, subject.name, subject, checkpoint, record)

    def variant(
        self,
        subject: Subject,
        checkpoint: Checkpoint,
        workload: str,
        precision: str,
        fp8: "Fp8Rounding | None",
        adapter: str = "",
    ) -> VariantBaseline:
        from gaudi_models.suite.reference.outputs import record_variant

        keys = [fp8.key if fp8 else "", adapter and f"adapter_{Adapter(Path(adapter)).fingerprint()}"]
        name = "-".join([subject.name, workload, precision, *filter(None, keys)])
        record = partial(record_variant, subject, checkpoint, workload, precision, fp8, adapter)
        return self._stored_or_made(VariantBaseline, name, subject, checkpoint, record)

    def measurements(self, subject: Subject, checkpoint: Checkpoint) -> Measurements:
        from gaudi_models.suite.reference.outputs import record_measurements

        record = partial(record_measurements, subject, checkpoint)
        return self._stored_or_made(Measurements, subject.name, subject, checkpoint, record)

    def _stored_or_made(
        self, kind: type[Baseline], name: str, subject: Subject, checkpoint: Checkpoint, record: Callable[[], Baseline]
    ) -> Baseline:
        if (kind, name) not in self._known:
            found: Any = self._stored.read(kind, name) if self._stored and not self._update else None
            if found and not checkpoint.matches(getattr(found, "origin", found).fingerprint):
                found = None
            if not found and subject.tier == "full" and not (self._update or self._computes_missing):
                raise NotRun("its reference is not stored, and may take hours; run it once with --update-baselines")
            self._known[kind, name] = found or self._make(kind, name, record)
        return self._known[kind, name]

    def require(self, kind: type[Reference], subject: Subject) -> None:
        """Cheap, so that a missing baseline is reported before gigabytes are fetched."""
        optional = self._update or self._computes_missing or subject.tier == "custom" or subject.is_gptq
        if self._stored and not optional:
            path = self._stored.path(kind, subject.name)
            if not path.exists():
                raise GaudiModelsError(f"the baseline {path} is missing; record it with: {record_command(subject)}")

    def _get(
        self, kind: type[Reference], subject: Subject, checkpoint: Checkpoint, record: Callable[[], Reference]
    ) -> Reference:
        if (kind, subject) not in self._known:
            self._known[kind, subject] = self._read(kind, subject, checkpoint) or self._make(kind, subject.name, record)
        return self._known[kind, subject]

    def _read(self, kind: type[Reference], subject: Subject, checkpoint: Checkpoint) -> Reference | None:
        if self._update or not self._stored:
            return None
        if subject.tier == "custom":
            return self._stored.find(kind, checkpoint.fingerprint())
        self.require(kind, subject)
        baseline = self._stored.read(kind, subject.name)
        if baseline and not checkpoint.matches(baseline.origin.fingerprint):
            raise GaudiModelsError(
                f"{self._stored.path(kind, subject.name)} was recorded from other weights or another config than "
                f"{checkpoint.folder} holds; if that is intended, run: {record_command(subject)}"
            )
        return baseline

    def _make(self, kind: type[Baseline], name: str, record: Callable[[], Baseline]) -> Baseline:
        with FileLock(self._fresh.folder / f"{kind.FOLDER}-{name}.lock"):
            baseline = self._fresh.read(kind, name)
            if baseline is None:
                with blamed_on_the_reference(f"run {name}"):
                    baseline = record()
                self._fresh.write(name, baseline)
        return baseline
