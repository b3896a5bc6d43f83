"""A host whose hl-smi is a script, and whose cards are the emulator's."""

import os

import pytest
import torch

from gaudi_models.devices.choosing import card_memories
from gaudi_models.devices.mode import torch_version

# Loads the emulator under the real package's name, so that `--device hpu` runs as it would on a Gaudi host.
_PACKAGE = """
import importlib, importlib.metadata, os, sys
assert os.environ["PT_HPU_LAZY_MODE"] == "0" or "+git" in importlib.metadata.version("torch"), "stock torch is not lazy"
from gaudi_models.runtime import emulator
del sys.modules[__name__]
emulator.install("gaudi3", "1.24.1")
importlib.import_module(__name__)
with open(os.environ["OPENED_CARDS"], "a") as log:
    print(os.environ["HLS_MODULE_ID"], file=log)
"""


@pytest.fixture
def gaudi_host(tmp_path, monkeypatch):
    """Call with what hl-smi should print. Returns the file that lists each card that a process has opened."""

    def install(answer, status=0, has_fork=True):
        (described := tmp_path / "torch-0.dist-info").mkdir(exist_ok=True)
        version = f"{torch.__version__.partition('+')[0]}+{'git1234567' if has_fork else 'cpu'}"
        (described / "METADATA").write_text(f"Name: torch\nVersion: {version}\n")
        torch_version.cache_clear()
        (tmp_path / "answer").write_text(answer)
        (tmp_path / "hl-smi").write_text(f"#!/bin/sh\ncat '{tmp_path}/answer'\nexit {status}\n")
        (tmp_path / "hl-smi").chmod(0o755)
        (tmp_path / "habana_frameworks.py").write_text(_PACKAGE)
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
        monkeypatch.setenv("GAUDI_MODELS_LOCKS", str(tmp_path / "locks"))
        monkeypatch.setenv("OPENED_CARDS", str(tmp_path / "opened"))
        monkeypatch.setenv("PT_HPU_AUTOLOAD", "0")
        monkeypatch.delenv("HABANA_VISIBLE_MODULES", raising=False)
        card_memories.cache_clear()
        return tmp_path / "opened"

    yield install
    torch_version.cache_clear()
    card_memories.cache_clear()
