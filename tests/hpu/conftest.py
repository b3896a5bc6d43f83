import os

import pytest

from gaudi_models.devices.choosing import card_memories

# Loads the emulator under the real package's name, so that `--device hpu` runs as it would on a Gaudi host.
_PACKAGE = """
import importlib, os, sys
from gaudi_models.runtime import emulator
del sys.modules[__name__]
emulator.install("gaudi3", "1.22.0")
importlib.import_module(__name__)
with open(os.environ["OPENED_CARDS"], "a") as log:
    print(os.environ["HLS_MODULE_ID"], file=log)
"""


@pytest.fixture
def gaudi_host(tmp_path, monkeypatch):
    """Call with what hl-smi should print. Returns the file that lists each card that a process has opened."""

    def install(answer, status=0):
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
    card_memories.cache_clear()
