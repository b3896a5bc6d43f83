"""Reading each kind of reference from the baselines folder, or computing it once for the whole run."""

import hashlib
import shlex
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from filelock import FileLock

from gaudi_models.errors import GaudiModelsError, require_extra
from gaudi_models.inputs.adapters import Adapter
from gaudi_models.inputs.checkpoint import Checkpoint
from gaudi_models.inputs.fingerprint import is_partial
from gaudi_models.inputs.measurements import Measurements
from gaudi_models.suite.cases.chosen import spec_words
from gaudi_models.suite.cases.selection import recorded_rows
from gaudi_models.suite.cases.workloads import WORKLOADS
from gaudi_models.suite.reference import blamed_on_the_reference
from gaudi_models.suite.reference.cached import cached, is_worth_caching
from gaudi_models.suite.results import NotRun, Outcome, Status
from gaudi_models.suite.samples.specs import SMALL, SMALL_MODEL, ModelSpec
from gaudi_models.suite.store.folder import SHIPPED, Baseline, BaselineStore, Reference, fingerprint_of
from gaudi_models.suite.store.formats import (
    OutputBaseline,
    ReferenceRow,
    ScoreBaseline,
    TrainingBaseline,
    VariantBaseline,
)

if TYPE_CHECKING:
    from gaudi_models.suite.reference.fp8 import Fp8Rounding


def record_command(spec: ModelSpec) -> str:
    which = spec_words(replace(spec, prompts=None, run_flags=(), card=None)) or [
        "--tier",
        spec.tier,
        "--only",
        spec.name,
    ]
    return shlex.join(["gaudi-models", "baselines", "record", *which])


def record_outputs(
    spec: ModelSpec, checkpoint: Checkpoint, workloads: Sequence[str] = (), is_kept: bool = True
) -> OutputBaseline:
    from gaudi_models.suite.reference import outputs

    usual = [name for name in WORKLOADS if (spec.tier, name) != ("small", "long")]
    return outputs.record_outputs(spec, checkpoint, workloads or usual, is_kept=is_kept)


def record_scores(spec: ModelSpec, checkpoint: Checkpoint, data_folder: str | None, drop: float = 0.0) -> ScoreBaseline:
    require_extra("eval", "lm-eval")
    from gaudi_models.suite.reference import scores

    return scores.record_scores(spec, checkpoint, list(spec.tasks), recorded_rows(spec, drop), data_folder)


def record_training(spec: ModelSpec, checkpoint: Checkpoint) -> TrainingBaseline:
    from gaudi_models.suite.reference.training import record_finetune

    return record_finetune(spec, checkpoint)


class Unconfirmed(NamedTuple):
    """A stored reference whose fingerprint is partial, and how it was made."""

    stored: Any
    checkpoint: Checkpoint
    precision: str = "float32"
    fp8: "Fp8Rounding | None" = None
    adapter: str = ""
    eval_data: str | None = None


class _Key(NamedTuple):
    kind: Any
    spec: ModelSpec
    name: str


class StoredReferences:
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
        self._unconfirmed: dict[_Key, Unconfirmed] = {}
        self._outdated: set[_Key] = set()
        self._notes: dict[_Key, str] = {}
        self._used: set[_Key] = set()  # by the case that is running

    def confirmed(self, check: Callable[[], Outcome], holds: Callable[[Unconfirmed], bool]) -> Outcome:
        """What `check` returns. A failure that rests on an outdated reference is not the engine's."""
        self._used.clear()
        outcome = check()
        if outcome.status is Status.REGRESSION and self._drop_outdated(holds):
            outcome = check()
        notes = [self._notes[key] for key in self._used if key in self._notes]
        return replace(outcome, summary="; ".join([outcome.summary, *sorted(set(notes))]))

    def outputs(self, spec: ModelSpec, checkpoint: Checkpoint) -> OutputBaseline:
        record = partial(record_outputs, spec, checkpoint, self._workloads, self._update)
        return self._get(_Key(OutputBaseline, spec, spec.name), checkpoint, record)

    def scores(
        self, spec: ModelSpec, checkpoint: Checkpoint, data_folder: str | None, drop: float = 0.0
    ) -> ScoreBaseline:
        record = partial(record_scores, spec, checkpoint, data_folder, drop)
        found = self._get(_Key(ScoreBaseline, spec, spec.name), checkpoint, record, eval_data=data_folder)
        asked = {task for name in spec.tasks for task in _tasks_under(name, found)}
        return replace(found, tasks={task: found.tasks[task] for task in found.tasks if task in asked or not asked})

    def training(self, spec: ModelSpec, checkpoint: Checkpoint) -> TrainingBaseline:
        record = partial(record_training, spec, checkpoint)
        return self._get(_Key(TrainingBaseline, spec, spec.name), checkpoint, record)

    def variant(
        self,
        spec: ModelSpec,
        checkpoint: Checkpoint,
        workload: str,
        precision: str,
        fp8: "Fp8Rounding | None",
        adapter: str = "",
    ) -> VariantBaseline:
        from gaudi_models.suite.reference.outputs import record_variant

        name = "-".join([spec.name, workload, *_how(precision, fp8, adapter)])
        record = partial(record_variant, spec, checkpoint, workload, precision, fp8, adapter)
        return self._get(
            _Key(VariantBaseline, spec, name), checkpoint, record, precision=precision, fp8=fp8, adapter=adapter
        )

    def rows(
        self,
        spec: ModelSpec,
        checkpoint: Checkpoint,
        precision: str,
        fp8: "Fp8Rounding | None",
        adapter: str,
        prompts: list[list[int]],
        steps: int,
    ) -> list[ReferenceRow]:
        """Finds the rows by the checkpoint's fingerprint, the precision and the prompts, whatever name they have."""
        from gaudi_models.suite.reference.outputs import record_rows

        content = checkpoint.fingerprint(), _how(precision, fp8, adapter), prompts, steps
        ending = f"-prompts_{hashlib.sha256(repr(content).encode()).hexdigest()[:24]}"
        for store in () if self._update else filter(None, (self._stored, self._fresh)):
            for name in store.names(VariantBaseline):
                if name.endswith(ending) and (found := store.read(VariantBaseline, name)):
                    return [row for request in found.requests for row in request.rows]
        record = partial(record_rows, spec, checkpoint, precision, fp8, adapter, prompts, steps)
        return self._make(VariantBaseline, spec.name + ending, record).requests[0].rows

    def measurements(self, spec: ModelSpec, checkpoint: Checkpoint) -> Measurements:
        from gaudi_models.suite.reference.outputs import record_measurements

        record = partial(record_measurements, spec, checkpoint)
        return self._get(_Key(Measurements, spec, spec.name), checkpoint, record)

    def require(self, kind: type[Reference], spec: ModelSpec) -> None:
        """Cheap, so that a missing baseline is reported before gigabytes are fetched."""
        optional = self._update or self._computes_missing or spec.tier == "custom" or spec.is_gptq
        if self._stored and not optional and spec.name not in self._stored.names(kind):
            path = self._stored.path(kind, spec.name)
            problem = NotRun if spec.is_opt_in else GaudiModelsError
            raise problem(f"the baseline {path} is missing; record it with: {record_command(spec)}")

    def _get(
        self,
        key: _Key,
        checkpoint: Checkpoint,
        record: Callable[[], Baseline],
        **how: Any,
    ) -> Baseline:
        self._used.add(key)
        if key not in self._known:
            found = self._read(key, checkpoint)
            if found and key.kind is not Measurements and key.spec.source and is_partial(fingerprint_of(found)):
                self._unconfirmed[key] = Unconfirmed(found, checkpoint, **how)
            if not found and self._may_cache(key, checkpoint):
                asked = key.spec.tier, key.name.removeprefix(key.spec.name), self._workloads
                record = partial(cached, key.kind, checkpoint, asked, record)
            self._known[key] = found or self._twin(key, checkpoint) or self._make(key.kind, key.name, record)
        return self._known[key]

    def _read(self, key: _Key, checkpoint: Checkpoint) -> Any:
        """None for a reference that is computed on the spot."""
        kind, spec, name = key
        if self._update:
            return None
        is_main = kind in (OutputBaseline, ScoreBaseline) or (kind, spec.tier) == (TrainingBaseline, "tiny")
        too_slow = spec.tier == "full" and not self._computes_missing
        if is_main:
            self.require(kind, spec)
        if self._stored:
            found = self._stored.find(kind, checkpoint, "" if is_main and spec.tier == "custom" else name)
            lacks_tasks = isinstance(found, ScoreBaseline) and not all(_tasks_under(each, found) for each in spec.tasks)
            if lacks_tasks and spec.tier == "custom":
                return None
            if found and key not in self._outdated and not (spec.source and _has_other_prompts(found, checkpoint)):
                return found
            if found or self._stored.namesakes(kind, name):
                changed = (
                    f"the checkpoint {checkpoint.folder} has changed since its {kind.FOLDER} baseline was recorded"
                )
                if too_slow or (is_main and spec.tier != "custom"):
                    how = record_command(spec) if is_main else "this case with --update-baselines"
                    raise GaudiModelsError(
                        f"{changed}: {self._stored.path(kind, name)} is of other weights, or of another config, "
                        f"tokenizer or chat template; if that is intended, run: {how}"
                    )
                self._notes[key] = f"{changed}, so the reference was computed anew"
        if too_slow and not is_main:
            raise NotRun("its reference is not stored, and may take hours; run it once with --update-baselines")
        return None

    def _may_cache(self, key: _Key, checkpoint: Checkpoint) -> bool:
        """Scores depend on a data set too, which no fingerprint covers."""
        return key.kind in (OutputBaseline, VariantBaseline) and not self._update and is_worth_caching(checkpoint)

    def _twin(self, key: _Key, checkpoint: Checkpoint) -> Any:
        """Returns the outputs of the same checkpoint under another name: this run's, or those that we ship."""
        if key.kind is not OutputBaseline or key.spec.tier != "custom" or self._update:
            return None
        found = self._fresh.find(OutputBaseline, checkpoint)
        if not found and key.spec.source == SMALL_MODEL:
            found = BaselineStore(SHIPPED).find(OutputBaseline, checkpoint, SMALL["llama"].name)
            if not found or is_partial(fingerprint_of(found)) or _has_other_prompts(found, checkpoint):
                return None
        # A checkpoint that has no chats lacks that workload in every reference.
        return found if found and set(self._workloads or WORKLOADS) <= {*found.workloads, "chat"} else None

    def _drop_outdated(self, holds: Callable[[Unconfirmed], bool]) -> bool:
        """Of the references that this case used. Each is put to transformers once."""
        dropped = False
        for key in self._used & self._unconfirmed.keys():
            try:
                with blamed_on_the_reference(f"run {key.name}"):
                    is_current = holds(self._unconfirmed.pop(key))
            except GaudiModelsError as error:  # a regression outranks trouble
                self._notes[key] = f"the stored reference was not confirmed, since {error}"
                continue
            if not is_current:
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


def _how(precision: str, fp8: "Fp8Rounding | None", adapter: str) -> list[str]:
    keys = [precision, fp8.key if fp8 else "", adapter and f"adapter_{Adapter(Path(adapter)).fingerprint()}"]
    return list(filter(None, keys))


def _tasks_under(name: str, stored: ScoreBaseline) -> list[str]:
    """A group's answers are stored by task, and lm-eval names those after their group."""
    return [name] if name in stored.tasks else [task for task in stored.tasks if task.startswith(f"{name}_")]


def _has_other_prompts(stored: object, checkpoint: Checkpoint) -> bool:
    """A partial fingerprint shows no template, and none shows a new release of the tokenizer's library."""
    if not isinstance(stored, OutputBaseline | VariantBaseline):
        return False
    from gaudi_models.suite.reference.outputs import prompts_hold

    with blamed_on_the_reference(f"render the chat template of {checkpoint.folder}"):
        workloads = stored.workloads if isinstance(stored, OutputBaseline) else {"": stored.requests}
        return not prompts_hold(workloads, checkpoint)
