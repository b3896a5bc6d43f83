"""Digests of what a run's verdicts depend on, so that two runs can be told to have had the same."""

import hashlib
import importlib.metadata
import importlib.util
import json
import os
import platform
import subprocess
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from gaudi_models.devices.software import installed_versions
from gaudi_models.engines.protocol import EngineChoice
from gaudi_models.engines.registry import require_known
from gaudi_models.errors import OptionError

PACKAGE = Path(__file__).parents[1]
CODE = (".py", ".so", ".ini", ".toml", ".cfg")

# Of the variables that Gaudi's software, torch, its kernels and the engines read.
_PREFIXES = tuple(
    """
    PT_ HABANA HCCL_ HCL_ HLS_ GC_ ENABLE_ EXPERIMENTAL_ QUANT_ INC_ CUDA_ CUBLAS_ CUDNN_ NCCL_ NVIDIA_ TORCH PYTORCH_
    ATEN_ OMP_ MKL_ DNNL_ ONEDNN_ DS_ DEEPSPEED_ TRANSFORMERS_ VLLM_ CXX LD_PRELOAD LD_LIBRARY_PATH
    """.split()
)
# The path is appended, so that the engine's own libraries come first.
_ASK = (
    "import sys; sys.path.append(sys.argv[1]); "
    "from gaudi_models.report.inputs import engine_here; print(engine_here(sys.argv[2]))"
)


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def digest_of_files(places: Iterable[Path], endings: tuple[str, ...] = ("",)) -> str:
    """By content and relative name, so that git has no say and a checkout may move."""
    return digest(
        [(str(path.relative_to(place)), _content(path)) for place in places for path in _under(place, endings)]
    )


def environment() -> dict[str, str]:
    """Digests, since a value may be private."""
    return {
        f"variable {name}": digest(value) for name, value in sorted(os.environ.items()) if name.startswith(_PREFIXES)
    }


def host(cards: Iterable[int]) -> str:
    return digest([platform.machine(), platform.release(), os.cpu_count(), list(cards)])


def module_code(place: str) -> str:
    """The code of the top-level package that holds `module:name`, which is not imported."""
    spec = importlib.util.find_spec(place.partition(":")[0].partition(".")[0])
    found = (spec.submodule_search_locations or [spec.origin or ""]) if spec else []
    return digest_of_files([Path(each) for each in found if each], CODE)


def engine_code(engine: EngineChoice) -> str:
    """Asked in the engine's own environment."""
    if not engine.python:
        return engine_here(engine.name)
    words = [engine.python, "-c", _ASK, str(PACKAGE.parent), engine.name]
    answer = subprocess.run(words, capture_output=True, text=True, errors="replace", check=False)
    if answer.returncode or not answer.stdout.split():
        cause = answer.stderr.strip().rpartition("\n")[2]
        raise OptionError(f"--engine-python {engine.python} cannot run gaudi-models: {cause}")
    return answer.stdout.split()[-1]


def engine_here(name: str) -> str:
    """The engine's code and its libraries. One that is edited in place keeps its version, so its files count."""
    loose = [Path(each) for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if each]
    edited = digest_of_files([*loose, *sorted(_editable_installs())], CODE)
    return digest([module_code(require_known(name)), installed_versions(), edited, sys.version])


def _editable_installs() -> Iterator[Path]:
    for distribution in importlib.metadata.distributions():
        origin = json.loads(distribution.read_text("direct_url.json") or "{}")
        if origin.get("dir_info", {}).get("editable") and distribution.metadata["Name"] != "gaudi-models":
            yield Path(url2pathname(urlsplit(origin["url"]).path))


def _under(place: Path, endings: tuple[str, ...]) -> Iterator[Path]:
    """Leaves out what is hidden, compiled, or a virtual environment."""
    if place.is_file():
        yield place
    seen = set()
    for root, folders, names in os.walk(place, followlinks=True):
        if "pyvenv.cfg" in names or os.path.realpath(root) in seen:
            folders.clear()
            continue
        seen.add(os.path.realpath(root))
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__pycache__")))
        yield from (Path(root, name) for name in sorted(names) if name.endswith(endings) and not name.startswith("."))


def _content(path: Path) -> str:
    try:
        return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else ""
    except OSError as error:  # whoever needs the file will say what is wrong
        return str(error.errno)
