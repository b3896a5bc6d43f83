"""--update-baselines: moving a run's new baselines into the baselines folder, once the run is over."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path

from gaudi_models.suite.gates.throughput import ThroughputBaseline
from gaudi_models.suite.store import CHECKPOINT_KINDS, BaselineStore, subject_of


def commit_baselines(fresh: BaselineStore, stored: BaselineStore, passed: Collection[str]) -> Iterator[str]:
    """`passed` names the checkpoints whose cases all agreed with their new reference. Says what it does."""
    for kind in CHECKPOINT_KINDS:
        for name, baseline in fresh.all(kind).items():
            if subject_of(name) in passed:
                yield f"wrote {stored.keep(name, baseline)}"
            else:
                yield f"refused to write {stored.path(kind, name)}: not every case passed against the reference"
    for machine, timed in fresh.all(ThroughputBaseline).items():  # which holds only cases that passed
        yield f"wrote {add_thresholds(stored, machine, timed)}"


def add_thresholds(store: BaselineStore, machine: str, new: ThroughputBaseline) -> Path:
    """The machine's other cases keep their thresholds."""
    with store.locked():
        merged = store.read(ThroughputBaseline, machine) or replace(new, cases={})
        for case_id, thresholds in new.cases.items():
            merged = merged.with_case(case_id, thresholds)
        return store.write(machine, merged)
