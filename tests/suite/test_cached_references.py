"""A costly reference is computed once, and is never taken for that of other content."""

import os

import pytest

from gaudi_models.inputs.checkpoint import Checkpoint
from gaudi_models.suite.reference import cached, outputs
from gaudi_models.suite.reference.stored import StoredReferences
from gaudi_models.suite.samples.specs import SMALL, SMALL_MODEL, TINY, custom_spec
from gaudi_models.suite.store.folder import SHIPPED, BaselineStore
from gaudi_models.suite.store.formats import OutputBaseline
from tests.helpers import edit_json

BASELINE = BaselineStore(SHIPPED).read(OutputBaseline, TINY["llama"].name)


@pytest.fixture
def computes(monkeypatch, tmp_path, tmp_path_factory):
    """Returns whether a new run computes the outputs of this source."""
    monkeypatch.setattr(cached, "cache_folder", lambda: tmp_path / "cache")
    monkeypatch.setattr(cached, "_WORTH_CACHING", 0)

    def run(source, workloads=("mixed",), update=False, checkpoint=None):
        calls = []
        monkeypatch.setattr(outputs, "record_outputs", lambda *_, **__: calls.append(1) or BASELINE)
        references = StoredReferences(None, tmp_path_factory.mktemp("run"), update, workloads)
        checkpoint = checkpoint or Checkpoint(source)
        found = references.outputs(custom_spec(str(source)), checkpoint)
        assert found == BASELINE or source == SMALL_MODEL
        return bool(calls)

    return run


def test_the_same_content_is_computed_once_under_any_name(computes, make_tiny):
    assert [computes(make_tiny("llama")) for _ in range(2)] == [True, False]


def test_any_change_computes_it_anew(computes, make_tiny, monkeypatch):
    folder = make_tiny("llama")
    assert computes(folder)
    assert computes(folder, workloads=("mixed", "chat"))
    assert computes(folder, update=True)
    edit_json(folder / "config.json", rms_norm_eps=0.5)
    assert computes(folder)
    monkeypatch.setattr(cached, "_software", lambda: "a later release")
    assert computes(folder)
    assert not computes(folder)


def test_a_damaged_entry_is_replaced_and_an_idle_one_removed(computes, make_tiny, tmp_path):
    computes(folder := make_tiny("llama"))
    [entry] = tmp_path.glob("cache/references/outputs/*.json")
    entry.write_text("[1, 2]")
    (idle := entry.with_stem("idle")).touch()
    os.utime(idle, (0, 0))
    assert (computes(folder), computes(folder), idle.exists()) == (True, False, False)


def test_a_cache_that_cannot_be_written_costs_only_time(computes, make_tiny, tmp_path):
    (tmp_path / "cache").touch()
    assert [computes(make_tiny("llama")) for _ in range(2)] == [True, True]


def test_the_shipped_reference_serves_its_own_weights_alone(computes, real_weights, make_tiny):
    assert SMALL["llama"].source == SMALL_MODEL
    assert not computes(SMALL_MODEL, checkpoint=real_weights)
    assert computes(SMALL_MODEL, checkpoint=Checkpoint(make_tiny("llama")))
