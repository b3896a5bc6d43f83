"""Where a run's references come from: the baselines folder, or transformers on the spot."""

import shlex
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from filelock import FileLock

from gaudi_models.adapters.files import Adapter
from gaudi_models.checkpoint import Checkpoint
from gaudi_models.errors import GaudiModelsError
from gaudi_models.extras import require_extra
from gaudi_models.fingerprint import is_partial
from gaudi_models.quant.measurements import Measurements
from gaudi_models.suite.baseline import OutputBaseline, VariantBaseline
from gaudi_models.suite.gates.scores import ScoreBaseline
from gaudi_models.suite.gates.training import TrainingBaseline
from gaudi_models.suite.outcome import NotRun, Outcome, Status
from gaudi_models.suite.reference import blamed_on_the_reference
from gaudi_models.suite.selection import EVAL_TASKS, recorded_rows
from gaudi_models.suite.store import Baseline, BaselineStore, Reference, fingerprint_of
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


class _Key(NamedTuple):
    kind: Any
    subject: Subject
    name: str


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
        self._known: dict[_Key, Any] = {}
        # For stored references whose fingerprint is partial: how transformers can tell whether each still holds.
        self._unconfirmed: dict[_Key, Callable[[], bool]] = {}
        self._outdated: set[_Key] = set()
        self._notes: dict[_Key, str] = {}
        self._used: set[_Key] = set()  # by the case that is running

    def confirmed(self, check: Callable[[], Outcome]) -> Outcome:
        """What `check` returns. A failure that rests on an outdated reference is not the engine's."""
        self._used.clear()
        outcome = check()
        if outcome.status is Status.REGRESSION and self._drop_outdated():
            outcome = check()
        notes = [self._notes[key] for key in self._used if key in self._notes]
        return replace(outcome, summary="; ".join([outcome.summary, *sorted(set(notes))]))

    def outputs(self, subject: Subject, checkpoint: Checkpoint) -> OutputBaseline:
        def holds(stored: OutputBaseline) -> bool:
            from gaudi_models.suite.reference.outdated import logprobs_hold
            from gaudi_models.suite.reference.rows import Sweeps

            return logprobs_hold(stored.workloads, Sweeps(checkpoint, subject.name), "float32")

        record = partial(record_outputs, subject, checkpoint, self._workloads)
        return self._get(_Key(OutputBaseline, subject, subject.name), checkpoint, record, holds)

    def scores(self, subject: Subject, checkpoint: Checkpoint, data_folder: str | None) -> ScoreBaseline:
        def holds(stored: ScoreBaseline) -> bool:
            from gaudi_models.suite.reference.scores import scores_hold

            return scores_hold(stored, checkpoint, stored.tasks, data_folder)

        record = partial(record_scores, subject, checkpoint, data_folder)
        return self._get(_Key(ScoreBaseline, subject, subject.name), checkpoint, record, holds)

    def training(self, subject: Subject, checkpoint: Checkpoint) -> TrainingBaseline:
        from gaudi_models.suite.reference.outdated import curve_holds

        record, holds = partial(record_training, subject, checkpoint), partial(curve_holds, checkpoint=checkpoint)
        return self._get(_Key(TrainingBaseline, subject, subject.name), checkpoint, record, holds)

    def variant(
        self,
        subject: Subject,
        checkpoint: Checkpoint,
        workload: str,
        precision: str,
        fp8: "Fp8Rounding | None",
        adapter: str = "",
    ) -> VariantBaseline:
        from gaudi_models.suite.reference.outdated import logprobs_hold
        from gaudi_models.suite.reference.outputs import record_variant
        from gaudi_models.suite.reference.rows import Sweeps

        def holds(stored: VariantBaseline) -> bool:
            sweeps = Sweeps(checkpoint, subject.name, fp8=fp8, adapter=adapter)
            return logprobs_hold({workload: stored.requests}, sweeps, precision)

        keys = [fp8.key if fp8 else "", adapter and f"adapter_{Adapter(Path(adapter)).fingerprint()}"]
        name = "-".join([subject.name, workload, precision, *filter(None, keys)])
        record = partial(record_variant, subject, checkpoint, workload, precision, fp8, adapter)
        return self._get(_Key(VariantBaseline, subject, name), checkpoint, record, holds)

    def measurements(self, subject: Subject, checkpoint: Checkpoint) -> Measurements:
        from gaudi_models.suite.reference.outputs import record_measurements

        record = partial(record_measurements, subject, checkpoint)
        return self._get(_Key(Measurements, subject, subject.name), checkpoint, record)

    def require(self, kind: type[Reference], subject: Subject) -> None:
        """Cheap, so that a missing baseline is reported before gigabytes are fetched."""
        optional = self._update or self._computes_missing or subject.tier == "custom" or subject.is_gptq
        if self._stored and not optional:
            path = self._stored.path(kind, subject.name)
            if not path.exists():
                raise GaudiModelsError(f"the baseline {path} is missing; record it with: {record_command(subject)}")

    def _get(
        self,
        key: _Key,
        checkpoint: Checkpoint,
        record: Callable[[], Baseline],
        holds: Callable[[Any], bool] | None = None,
    ) -> Baseline:
        self._used.add(key)
        if key not in self._known:
            found = self._read(key, checkpoint)
            if found and holds and key.subject.source and is_partial(fingerprint_of(found)):
                self._unconfirmed[key] = partial(holds, found)
            self._known[key] = found or self._make(key.kind, key.name, record)
        return self._known[key]

    def _read(self, key: _Key, checkpoint: Checkpoint) -> Any:
        """None for a reference that is computed on the spot."""
        kind, subject, name = key
        if self._update:
            return None
        is_main = kind in (OutputBaseline, ScoreBaseline) or (kind, subject.tier) == (TrainingBaseline, "tiny")
        too_slow = subject.tier == "full" and not self._computes_missing
        if is_main:
            self.require(kind, subject)
        if self._stored:
            found = self._stored.find(kind, checkpoint, "" if is_main and subject.tier == "custom" else name)
            if found and key not in self._outdated and not (subject.source and _has_other_prompts(found, checkpoint)):
                return found
            if found or self._stored.namesakes(kind, name):
                changed = (
                    f"the checkpoint {checkpoint.folder} has changed since its {kind.FOLDER} baseline was recorded"
                )
                if too_slow or (is_main and subject.tier != "custom"):
                    how = record_command(subject) if is_main else "this case with --update-baselines"
                    raise GaudiModelsError(
                        f"{changed}: {self._stored.path(kind, name)} is of other weights, or of another config, "
                        f"tokenizer or chat template; if that is intended, run: {how}"
                    )
                self._notes[key] = f"{changed}, so the reference was computed anew"
        if too_slow and not is_main:
            raise NotRun("its reference is not stored, and may take hours; run it once with --update-baselines")
        return None

    def _drop_outdated(self) -> bool:
        """Of the references that this case used. Each is put to transformers once."""
        dropped = False
        for key in self._used & self._unconfirmed.keys():
            try:
                with blamed_on_the_reference(f"run {key.name}"):
                    holds = self._unconfirmed.pop(key)()
            except GaudiModelsError as error:  # a regression outranks trouble
                self._notes[key] = f"the stored reference was not confirmed, since {error}"
                continue
            if not holds:
                self._outdated.add(key)
                del self._known[key]
                dropped = True
        return dropped

    def _make(self, kind: type[Baseline], name: str, record: Callable[[], Baseline]) -> Baseline:
        with FileLock(self._fresh.folder / f"{kind.FOLDER}-{name}.lock"):
            baseline = self._fresh.read(kind, name)
            if baseline is None:
                with blamed_on_the_reference(f"run {name}"):
                    baseline = record()
                self._fresh.write(name, baseline)
        return baseline


def _has_other_prompts(stored: object, checkpoint: Checkpoint) -> bool:
    """No fingerprint shows a template that prints the date, and a partial one shows no template at all."""
    if not isinstance(stored, OutputBaseline | VariantBaseline):
        return False
    from gaudi_models.suite.reference.outdated import prompts_hold

    with blamed_on_the_reference(f"render the chat template of {checkpoint.folder}"):
        workloads = stored.workloads if isinstance(stored, OutputBaseline) else {"": stored.requests}
        return not prompts_hold(workloads, checkpoint)
