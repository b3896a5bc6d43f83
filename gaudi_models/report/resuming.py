"""What an unfinished run has settled. A verdict is kept only for the same inputs."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from datetime import datetime, timedelta
from pathlib import Path

from gaudi_models.base.git import UNKNOWN_COMMIT
from gaudi_models.devices.software import changed_values
from gaudi_models.engines.registry import SERVER, VLLM
from gaudi_models.errors import GaudiModelsError
from gaudi_models.report.folder import RUN_FILE
from gaudi_models.report.run_file import read_run
from gaudi_models.suite.results import Run
from gaudi_models.suite.samples.specs import ModelSpec

MAX_AGE_HOURS = 20  # less than a day, so that a nightly never takes over the last night's verdicts
_SERVERS = SERVER, VLLM
_A_SERVER = "a server cannot show that its code and weights are the same"


def resumed(folder: Path, now: Run, specs: Iterable[ModelSpec]) -> tuple[Run, list[str]]:
    """`now` with the results that it may take over from the run in `folder`, and lines that say why it took no more."""
    try:
        last = read_run(folder / RUN_FILE)
    except GaudiModelsError as error:
        return now, [f"nothing to resume: {error}"]
    settled = [result for result in last.results if result.judged]
    if not (last.interrupted and settled):
        return now, [f"nothing to resume: {folder} holds no unfinished run with a verdict"]
    if reasons := list(_objections(last, now)):
        return now, [f"nothing to resume, so its {len(settled)} verdicts are not kept: {'; '.join(reasons)}"]
    by_name = {spec.name: spec for spec in specs}
    stored = {(result.checkpoint, result.fingerprint) for result in settled if result.checkpoint}
    changed = {(name, then) for name, then in stored if not _is_unchanged(by_name.get(name), then)}
    kept = [result for result in settled if (result.checkpoint, result.fingerprint) not in changed]
    served, kept = (
        [each for each in kept if each.engine in _SERVERS],
        [each for each in kept if each.engine not in _SERVERS],
    )
    lines = [f"resuming the run of {last.started}, with its {len(kept)} results"]
    lines += [
        f"not kept: the verdicts of {name}, whose weights or settings have changed" for name, _ in sorted(changed)
    ]
    lines += [f"not kept: the verdicts of {name}, since {_A_SERVER}" for name in sorted({r.checkpoint for r in served})]
    return replace(now, results=kept, resumed_from=(last.resumed_from or last.started) if kept else ""), lines


def _objections(last: Run, now: Run) -> Iterator[str]:
    if not last.inputs:
        yield "that run did not record its inputs"
        return
    if now.engine in _SERVERS:
        yield _A_SERVER
    if UNKNOWN_COMMIT in (last.commit, now.commit):
        yield "git does not tell the commit; if another user owns the checkout, add it to git's safe.directory"
    if not all(_is_recent(started, now) for started in (last.started, last.resumed_from) if started):
        yield f"that run did not start within the last {MAX_AGE_HOURS} hours"
    if versions := changed_values(last.software, now.software):
        yield f"the software has changed ({', '.join(versions[:3])})"
    then, wanted = (run.setting | run.inputs | {"shard": run.shard} for run in (last, now))
    if changed := [what for what in then | wanted if then.get(what) != wanted.get(what)]:
        yield f"these have changed: {', '.join(changed)}"


def _is_recent(started: str, now: Run) -> bool:
    try:
        age = datetime.fromisoformat(now.started) - datetime.fromisoformat(started)
    except (TypeError, ValueError):
        return False
    return timedelta(0) <= age <= timedelta(hours=MAX_AGE_HOURS)


def _is_unchanged(spec: ModelSpec | None, fingerprint: str) -> bool:
    try:
        return bool(spec and fingerprint and spec.files().matches(fingerprint))
    except GaudiModelsError:
        return False
