"""The decoded weights take much disk, so their folder's life is tested."""

import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from gaudi_models.errors import GaudiModelsError
from gaudi_models.inputs.checkpoint import Checkpoint
from gaudi_models.suite.reference import formats
from gaudi_models.suite.reference.formats import decoded, folder
from tests.formats.files import copy_of, edit_tensors
from tests.helpers import ROOT

HOLDS_IT = """
import sys, pathlib
from gaudi_models.inputs.checkpoint import Checkpoint
from gaudi_models.suite.reference.formats import decoded
print(decoded(Checkpoint(pathlib.Path(sys.argv[1]))).folder, flush=True)
input()
"""


@pytest.fixture
def source(tmp_path, monkeypatch):
    checkpoint = Checkpoint(copy_of("modelopt-fp8", tmp_path))
    monkeypatch.setenv("GAUDI_MODELS_CACHE", str(tmp_path / "cache"))
    yield checkpoint
    folder.release()
    assert not list((tmp_path / "cache" / "decoded").iterdir())


def test_it_is_decoded_once_in_small_shards_and_again_when_a_weight_changes(source, monkeypatch):
    monkeypatch.setattr(formats, "_SHARD_BYTES", 20_000)
    first = decoded(source)
    shards = {path: path.stat() for path in first.folder.glob("*.safetensors")}
    assert len(shards) > 5
    assert max(each.st_size for each in shards.values()) < 21_000
    assert {path: path.stat() for path in decoded(source).folder.glob("*.safetensors")} == shards
    edit_tensors(source.folder, lambda tensors: tensors["model.norm.weight"].zero_())
    assert torch.count_nonzero(decoded(Checkpoint(source.folder)).read("model.norm.weight")) == 0


def test_a_small_disk_is_named_before_anything_is_written(source, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(GaudiModelsError, match="are free; set GAUDI_MODELS_CACHE to a larger disk"):
        decoded(source)


def test_an_earlier_model_makes_room_and_a_large_one_is_announced(source, tmp_path, monkeypatch, capsys):
    earlier = decoded(source).folder
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0 if earlier.exists() else 2**40))
    monkeypatch.setattr(folder, "_ANNOUNCED_BYTES", 1)
    edit_tensors(source.folder, lambda tensors: tensors["model.norm.weight"].zero_())
    assert decoded(Checkpoint(source.folder)).folder.is_dir()
    assert "removed when the run ends" in capsys.readouterr().err
    assert not earlier.exists()


@pytest.mark.nightly
@pytest.mark.parametrize("killed", [False, True])
def test_it_lasts_until_its_last_user_ends(source, killed):
    words = [sys.executable, "-c", HOLDS_IT, source.folder]
    with subprocess.Popen(words, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as other:
        shared = decoded(source).folder
        assert other.stdout.readline().strip() == str(shared)
        folder.release()
        assert shared.is_dir()
        other.kill() if killed else other.communicate("\n")
    assert shared.is_dir() == killed
    edit_tensors(source.folder, lambda tensors: tensors["model.norm.weight"].zero_())
    decoded(Checkpoint(source.folder))
    assert not shared.exists()
