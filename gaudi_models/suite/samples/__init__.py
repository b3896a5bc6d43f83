"""The checkpoints that the suite builds for itself, kept in a cache folder."""

import hashlib
import shutil
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from gaudi_models.inputs.hub import cache_folder
from gaudi_models.runtime.models import FAMILIES


def built(name: str, build: Callable[[Path], None]) -> Path:
    """Builds once per version of the recipes in this package. A half-built folder is never seen."""
    files = sorted(Path(__file__).parent.glob("*.py"))
    recipes = b"".join(path.read_bytes() for path in files if path.name != "specs.py")  # That file only names them.
    recipes += repr(getattr(FAMILIES.get(name.partition("-")[0]), "SAMPLE", "")).encode()
    folder = cache_folder() / hashlib.sha256(recipes).hexdigest()[:12] / name
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            partial = folder.with_name(f"{name}.partial")
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            build(partial)
            partial.rename(folder)
    return folder
