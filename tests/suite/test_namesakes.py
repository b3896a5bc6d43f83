"""Checkpoints that share a name, and files that are not ours, in a baselines folder."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from gaudi_models.errors import GaudiModelsError
from gaudi_models.inputs.measurements import Measurements
from gaudi_models.runtime.models.checkpoint import DecoderCheckpoint
from gaudi_models.suite.store.folder import CHECKPOINT_KINDS, BaselineStore, add_thresholds, fingerprint_of
from gaudi_models.suite.store.formats import OutputBaseline
from gaudi_models.suite.store.thresholds import CaseThresholds, ImportedBaseline, Threshold, ThroughputBaseline
from gaudi_models.suite.upkeep.stale import prune
from gaudi_models.suite.upkeep.updating import commit_baselines
from tests.helpers import ROOT

SHIPPED = BaselineStore(ROOT / "baselines")
NAME = "llama-custom_checkpoint_500"
CASE = f"{NAME}-flash-reuse-bucket_internal-tp1-bf16"


@pytest.fixture
def store(tmp_path):
    return BaselineStore(tmp_path / "baselines")


def custom(kind, fingerprint):
    shipped = SHIPPED.read(kind, SHIPPED.names(kind)[0])
    changes = {"checkpoint": "checkpoint-500", "fingerprint": fingerprint}
    if kind is Measurements:
        return replace(shipped, **changes)
    return replace(shipped, origin=replace(shipped.origin, **changes))


def timed(fingerprint, seconds=1.0, case=CASE):
    return ThroughputBaseline("a device", {}, {case: CaseThresholds(fingerprint, *[Threshold(seconds, 0.01)] * 3)})


@pytest.mark.parametrize("kind", CHECKPOINT_KINDS)
def test_each_namesake_keeps_and_finds_its_own_baseline(kind, store, make_tiny, tmp_path):
    checkpoints = [DecoderCheckpoint(make_tiny("llama", seed=seed)) for seed in (1, 2)]
    fresh = BaselineStore(tmp_path / "fresh")
    for checkpoint in checkpoints * 2:
        fresh.write(NAME, custom(kind, checkpoint.fingerprint()))
        list(commit_baselines(fresh, store, [NAME]))
    assert len(store.names(kind)) == 2
    for checkpoint in checkpoints:
        assert fingerprint_of(store.find(kind, checkpoint, NAME)) == checkpoint.fingerprint()


def test_a_partial_fingerprint_is_neither_replaced_nor_preferred(store, make_tiny):
    checkpoint = DecoderCheckpoint(make_tiny("llama"))
    for fingerprint in (checkpoint.fingerprint()[:16], checkpoint.fingerprint()):
        store.keep(NAME, custom(OutputBaseline, fingerprint))
    assert len(store.names(OutputBaseline)) == 2
    assert store.find(OutputBaseline, checkpoint).origin.fingerprint == checkpoint.fingerprint()


def test_namesakes_keep_their_thresholds_through_a_prune(store):
    store.keep(NAME, custom(OutputBaseline, "a"))
    for fingerprint, seconds in (("a", 1), ("b", 2), ("b", 3)):
        add_thresholds(store, "machine", timed(fingerprint, seconds))
    assert prune(store) == []
    stored = store.read(ThroughputBaseline, "machine")
    assert [stored.thresholds_for(CASE, each).decode.seconds for each in "ab"] == [1, 3]
    assert len(stored.cases) == 2


def test_changes_at_the_same_time_lose_nothing(store):
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda number: add_thresholds(store, "machine", timed("a", case=str(number))), range(16)))
    assert len(store.read(ThroughputBaseline, "machine").cases) == 16


@pytest.mark.parametrize("name", ["release-candidate", "llama-v2", "llama-tiny", "mine"])
def test_prune_keeps_a_renamed_custom_baseline(store, name):
    store.write(name, custom(OutputBaseline, "a"))
    assert (prune(store), store.names(OutputBaseline)) == ([], [name])


def test_files_that_we_did_not_write_are_neither_pruned_nor_replaced(store):
    (folder := store.folder / "outputs").mkdir(parents=True)
    (folder / "llama-notes.json").write_text('{"mine": 1}')
    shutil.copy(SHIPPED.path(OutputBaseline, "llama-tiny"), folder / "llama-tiny.backup.json")
    assert prune(store) == []
    with pytest.raises(GaudiModelsError, match="not replaced"):
        store.write("llama-notes", custom(OutputBaseline, "a"))


def test_a_second_import_keeps_the_other_figures(store, command, tmp_path):
    for model, speed in (("a", 1), ("b", 2), ("b", 3)):
        entry = {f"test_text_generation_torch_compile[{model}]": {"gaudi2": {"throughput": speed}}}
        (path := tmp_path / "theirs.json").write_text(json.dumps(entry))
        assert command("baselines", "import", path, "--baselines", store.folder)[0] == 0
    [imported] = store.all(ImportedBaseline).values()
    assert [(each.model, each.tokens_per_second) for each in imported.figures] == [("a", 1), ("b", 3)]
