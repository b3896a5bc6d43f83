"""The folders of decoded weights. They are large, so each lasts only while some process uses it."""

import atexit
import contextlib
import fcntl
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from gaudi_models.base.files import locked, prepare_folder
from gaudi_models.errors import GaudiModelsError
from gaudi_models.inputs.hub import cache_folder

_ANNOUNCED_BYTES = 2**30
_USERS = "users"  # Each process that uses a folder holds a shared lock on this file beside its weights.
_held: dict[Path, BinaryIO] = {}


def held_folder(key: str, fill: Callable[[Path], None]) -> Path:
    """Returns the folder of this key. Of the processes that ask at once, one fills it and the others wait."""
    home = cache_folder().absolute() / "decoded" / key
    if (folder := home / "model").is_dir() and home in _held:
        return folder
    prepare_folder(home.parent)
    with locked(home.parent / "folders"):
        home.mkdir(exist_ok=True)
        _held[home] = (home / _USERS).open("a+b")
        fcntl.flock(_held[home], fcntl.LOCK_SH)
        _remove_unused(home.parent)  # A run that was killed could not.
    with locked(folder):
        if not folder.is_dir():
            shutil.rmtree(partial := home / "partial", ignore_errors=True)
            partial.mkdir()
            try:
                fill(partial)
                partial.rename(folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    return folder


def make_room(folder: Path, size: int, source: Path) -> None:
    """If the disk is short, this process first gives up the checkpoints that it decoded before."""
    if shutil.disk_usage(folder).free < size:
        release(but=folder.parent)
    needs = f"The reference needs {size / 1e9:,.1f} GB in {folder.parent.parent} for the decoded weights of {source}"
    if (free := shutil.disk_usage(folder).free) < size:
        raise GaudiModelsError(f"{needs}, and {free / 1e9:,.1f} GB are free; set GAUDI_MODELS_CACHE to a larger disk")
    if size >= _ANNOUNCED_BYTES:
        print(f"{needs}. They are removed when the run ends.", file=sys.stderr)


@atexit.register
def release(but: Path | None = None) -> None:
    for home in _held.keys() - {but}:
        _held.pop(home).close()
        if home.is_dir():
            with contextlib.suppress(GaudiModelsError), locked(home.parent / "folders"):
                _remove_unused(home.parent)


def _remove_unused(root: Path) -> None:
    for home in filter(Path.is_dir, root.iterdir()):
        with contextlib.suppress(OSError), (home / _USERS).open("a+b") as users:
            fcntl.flock(users, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(home)
