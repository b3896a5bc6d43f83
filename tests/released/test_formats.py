"""What a user stored with a release still opens whole.

The release's own code wrote each file in v1/, and the large ones hold only a few rows. Never edit or rewrite them.
"""

import json
import shutil
from pathlib import Path

import pytest

from gaudi_models.base.records import to_plain
from gaudi_models.engines.recording import read_recording
from gaudi_models.report.run_file import read_run
from gaudi_models.suite.samples.specs import TINY
from gaudi_models.suite.store.folder import CHECKPOINT_KINDS, BaselineStore
from gaudi_models.suite.store.known import read_known
from gaudi_models.suite.store.thresholds import ImportedBaseline, ThroughputBaseline
from gaudi_models.triage.command import read_requests
from gaudi_models.triage.trace.record import read_trace

V1 = Path(__file__).parent / "v1"
READERS = {
    "run.json": read_run,
    "trace.json": read_trace,
    "requests.json": lambda path: {"requests": read_requests(str(path))},
    "baselines/known_failures.json": lambda path: {"failures": read_known(path.parent)},
}


def assert_whole(text, record):
    """Today's record may hold more."""

    def leaves(value, place=()):
        items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else None
        if items is None:
            return {place: value}
        return {where: leaf for key, item in items for where, leaf in leaves(item, (*place, key)).items()}

    stored = {key: value for key, value in json.loads(text).items() if key not in ("format", "version")}
    assert leaves(stored)
    assert leaves(stored).items() - leaves(json.loads(json.dumps(to_plain(record)))).items() == set()


@pytest.mark.parametrize("kind", [*CHECKPOINT_KINDS, ThroughputBaseline, ImportedBaseline])
def test_a_baseline_opens_whole(kind):
    store = BaselineStore(V1 / "baselines")
    [(name, baseline)] = store.all(kind).items()
    assert_whole(store.path(kind, name).read_text(), baseline)


@pytest.mark.parametrize("name", READERS)
def test_a_record_opens_whole(name):
    assert_whole((V1 / name).read_text(), READERS[name](V1 / name))


def test_a_recording_opens_whole_and_passes(command):
    path, checkpoint = V1 / "recording.jsonl", TINY["gemma"].checkpoint()
    [row] = read_recording(path, checkpoint.config.vocab_size).values()
    assert_whole(path.read_text(), row)
    assert command("check", "--model", checkpoint.folder, "--recorded", path)[0] == 0


def test_a_stored_fingerprint_still_names_its_checkpoint():
    stored = json.loads((V1 / "baselines/outputs/gemma-tiny.json").read_text())["origin"]["fingerprint"]
    assert [TINY[family].checkpoint().matches(stored) for family in ("gemma", "llama")] == [True, False]


def test_generate_replaces_its_results_with_the_same_fields(command, tmp_path):
    """Only users' scripts read this file."""
    path = Path(shutil.copy(V1 / "results.json", tmp_path))
    old = json.loads(path.read_text())
    flags = ("--prompt", "The sea", "--max_new_tokens", 4, "--warmup", 0, "--n_iterations", 1, "--device", "cpu")
    assert command("generate", "--model", TINY["gemma"].checkpoint().folder, *flags, "--output_dir", tmp_path)[0] == 0
    new = json.loads(path.read_text())
    assert old.keys() <= new.keys()
    assert all(new[key] == old[key] for key in ("format", "input", "output", "token_ids", "dtype", "world_size"))
