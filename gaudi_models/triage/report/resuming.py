"""What an interrupted run has settled."""

from pathlib import Path

from gaudi_models.suite.outcome import Status
from gaudi_models.triage.report.run import FILE, Result, Run, read_run

_TRIED_AGAIN = (Status.ERROR, Status.INCONCLUSIVE, Status.UNAVAILABLE)


def settled_results(folder: Path, now: Run) -> tuple[list[Result], str]:
    """The results that `now` may take over from the run in `folder`, and a line that says so or says why not."""
    if not (folder / FILE).exists() or not (last := read_run(folder)).interrupted:
        return [], f"nothing to resume: {folder} holds no interrupted run"
    then, wanted = (run.setting | {"software": run.software, "shard": run.shard} for run in (last, now))
    if changed := [what for what, value in wanted.items() if value != then[what]]:
        return [], f"nothing to resume: the {changed[0]} has changed since the run in {folder}"
    kept = [result for result in last.results if result.status not in _TRIED_AGAIN]
    return kept, f"resuming the run of {last.started}, with its {len(kept)} results"
