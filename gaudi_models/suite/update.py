"""--update-baselines: moving a run's new baselines into the baselines folder, once the run is over."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from gaudi_models.suite.gates.throughput import ThroughputBaseline
from gaudi_models.suite.store import CHECKPOINT_KINDS, BaselineStore, subject_of


def commit_baselines(fresh: BaselineStore, stored: BaselineStore, passed: Collection[str]) -> Iterator[str]:
    """`passed` names the checkpoints whose cases all agreed with their new reference. Says what it does."""
    for kind in (*CHECKPOINT_KINDS, ThroughputBaseline):
        for name, baseline in fresh.all(kind).items():
            if kind is ThroughputBaseline:  # holds only cases that passed; the others keep their thresholds
                earlier = stored.read(kind, name)
                cases = (earlier.cases if earlier else {}) | baseline.cases
                baseline = replace(baseline, cases=dict(sorted(cases.items())))
            elif subject_of(name) not in passed:
                yield f"refused to write {stored.path(kind, name)}: not every case passed against the reference"
                continue
            yield f"wrote {stored.write(name, baseline)}"
