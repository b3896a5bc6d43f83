"""What stands between optimum-habana and a host with no card. docs/judging-an-engine.md lists each point."""

import contextlib
import functools
import importlib.machinery
import importlib.util
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from gaudi_models.devices.cards import PLUGIN
from gaudi_models.devices.launch import SCRATCH_VARIABLE
from gaudi_models.errors import GaudiModelsError, first_line


@functools.cache
def import_optimum_habana(emulated_release: str | None) -> None:
    """It then replaces transformers' classes, for the life of the process."""
    try:
        if emulated_release:
            _show_to_pip(emulated_release)
        with _torchvision_importable():
            from optimum.habana.transformers.modeling_utils import adapt_transformers_to_gaudi

            adapt_transformers_to_gaudi()
    except Exception as error:  # a mismatch between libraries surfaces as any kind of error
        raise GaudiModelsError(f"cannot import optimum-habana in {sys.executable}: {first_line(error)}") from error


def _show_to_pip(release: str) -> None:
    """It asks pip for the Gaudi release, in a shell, and the emulator is no installed package."""
    folder = Path(tempfile.mkdtemp(dir=os.environ.get(SCRATCH_VARIABLE)))
    (record := folder / f"{PLUGIN.replace('-', '_')}-{release}.dist-info").mkdir()
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {PLUGIN}\nVersion: {release}\n")
    for variable, first in (("PYTHONPATH", str(folder)), ("PATH", os.path.dirname(sys.executable))):
        os.environ[variable] = os.pathsep.join(filter(None, [first, os.environ.get(variable)]))
    os.environ["PIP_DISABLE_PIP_VERSION_CHECK"] = "1"


@contextlib.contextmanager
def _torchvision_importable() -> Iterator[None]:
    """One vision tokenizer imports it, and PyPI has no torchvision for every build of torch."""
    if importlib.util.find_spec("torchvision"):
        yield
        return
    stand_in = importlib.util.module_from_spec(importlib.machinery.ModuleSpec("torchvision", None))
    vars(stand_in)["transforms"] = ModuleType("torchvision.transforms")
    sys.modules["torchvision"] = stand_in
    try:
        yield
    finally:
        del sys.modules["torchvision"]
