"""The *rival* is what a paired timing runs beside the candidate: another commit, environment or server."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from gaudi_models.base.git import git_says
from gaudi_models.engines.flags import checked_url, interpreter
from gaudi_models.engines.protocol import EngineChoice
from gaudi_models.engines.registry import SERVER, VLLM, require_known
from gaudi_models.errors import OptionError

_FLAG = "--against"
_PACKAGES = {VLLM: ("vllm_gaudi", "vllm"), "optimum-habana": ("optimum",)}


@contextlib.contextmanager
def rival_of(engine: EngineChoice, named: str) -> Iterator[EngineChoice]:
    if engine.server:
        yield replace(engine, server=replace(engine.server, base_url=checked_url(named, _FLAG)))
    elif "://" in named:
        raise OptionError(f"{_FLAG} takes a URL only with --engine {SERVER}")
    elif os.path.isfile(os.path.expanduser(named)):
        python = interpreter(named, _FLAG)
        yield (
            replace(engine, launch=replace(engine.launch, python=python))
            if engine.launch
            else replace(engine, python=python)
        )
    else:
        with tempfile.TemporaryDirectory(prefix="gaudi-models-rival-") as folder:
            yield replace(engine, tree=str(_checked_out(named, Path(folder), engine)))


def _checked_out(named: str, folder: Path, engine: EngineChoice) -> Path:
    """The commit is of the repository in which the run was started."""
    archive, tree = folder / "commit.zip", folder / "tree"
    if commit := git_says(Path(), "rev-parse", "--verify", "--quiet", "--end-of-options", f"{named}^{{commit}}"):
        git_says(Path(), "archive", "-0", "--output", str(archive), commit)
    if not archive.exists():
        raise OptionError(f"{_FLAG}: {named} is neither an interpreter nor a commit of {Path.cwd()}")
    shutil.unpack_archive(archive, tree)
    # Otherwise both sides would run the same code, and pass.
    packages = _PACKAGES.get(engine.name) or (require_known(engine.name).partition(":")[0].partition(".")[0],)
    if not any((tree / each).is_dir() or (tree / f"{each}.py").is_file() for each in packages):
        raise OptionError(f"{_FLAG}: the commit {named} holds no {packages[0]}; name an environment that has it")
    return tree
