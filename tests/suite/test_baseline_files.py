import filecmp
import os
import shutil

import pytest

from gaudi_models.errors import GaudiModelsError
from gaudi_models.suite.store.folder import BaselineStore
from gaudi_models.suite.store.formats import OutputBaseline, ScoreBaseline
from tests.helpers import ROOT, edit_json

SHIPPED = BaselineStore(ROOT / "baselines")
NAME = "gemma-tiny"


@pytest.fixture
def store(tmp_path):
    return BaselineStore(shutil.copytree(SHIPPED.folder, tmp_path / "baselines"))


@pytest.mark.parametrize("kind", [OutputBaseline, ScoreBaseline])
def test_shipped_baselines_read_and_write_back_unchanged(kind, tmp_path):
    paths = sorted((SHIPPED.folder / kind.FOLDER).glob("*.json"))
    assert paths
    for path in paths:
        written = BaselineStore(tmp_path).write(path.stem, SHIPPED.read(kind, path.stem))
        assert filecmp.cmp(written, path, shallow=False), path.name


def test_a_baseline_saved_on_windows_reads_the_same(store):
    path = store.path(OutputBaseline, NAME)
    path.write_bytes(path.read_text("utf-8").replace("\n", "\r\n").encode("utf-8-sig"))
    assert store.read(OutputBaseline, NAME) == SHIPPED.read(OutputBaseline, NAME)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: edit_json(path, version=99), "version 99.*upgrade"),
        (lambda path: edit_json(path, drop=["origin"]), "origin"),
        (lambda path: path.write_text("{\n<<<<<<< HEAD\n"), "line 2: an unresolved merge conflict"),
        (lambda path: path.write_text(""), "not valid JSON"),
    ],
)
def test_a_damaged_baseline_is_named(store, damage, message):
    damage(store.path(OutputBaseline, NAME))
    with pytest.raises(GaudiModelsError, match=f"{NAME}.json.*{message}"):
        store.read(OutputBaseline, NAME)


def test_a_failed_write_keeps_the_old_file(store, monkeypatch):
    def disk_full(descriptor):
        raise OSError(28, "No space left on device")

    before = sorted(store.folder.rglob("*"))
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(GaudiModelsError, match="No space left"):
        store.write(NAME, SHIPPED.read(OutputBaseline, "llama-tiny"))
    assert store.read(OutputBaseline, NAME) == SHIPPED.read(OutputBaseline, NAME)
    assert sorted(store.folder.rglob("*")) == before
