"""--update-baselines: moving a run's new baselines into the baselines folder, once the run is over."""

from collections.abc import Collection, Iterator

from gaudi_models.suite.store.folder import CHECKPOINT_KINDS, BaselineStore, add_thresholds, spec_of
from gaudi_models.suite.store.thresholds import ThroughputBaseline


def commit_baselines(fresh: BaselineStore, stored: BaselineStore, passed: Collection[str]) -> Iterator[str]:
    """`passed` names the checkpoints whose cases all agreed with their new reference. Says what it does."""
    for kind in CHECKPOINT_KINDS:
        for name, baseline in fresh.all(kind).items():
            if spec_of(name) in passed:
                yield f"wrote {stored.keep(name, baseline)}"
            else:
                yield f"refused to write {stored.path(kind, name)}: not every case passed against the reference"
    for machine, timed in fresh.all(ThroughputBaseline).items():  # which holds only cases that passed
        yield f"wrote {add_thresholds(stored, machine, timed)}"
