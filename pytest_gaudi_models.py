"""pytest loads this in every project. It loads the suite's plugin only for a run that asks for the suite.

It lies outside the package, so that other projects import nothing of that.
"""

import os
from collections.abc import Generator
from pathlib import Path

import pytest

_OPTIONS = ("--models", "--model", "--case")
_FILES = ("gaudi-models.yaml", "gaudi-models.yml")


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(
    early_config: pytest.Config, parser: pytest.Parser, args: list[str]
) -> Generator[None, None, None]:
    """Waits for the conftest.py files, since a project may have an option of the same name for its own ends."""
    yield
    known, unknown = parser.parse_known_and_unknown_args(args)
    places = [Path(word.partition("::")[0]) for word in known.file_or_dir]
    if unknown or not places:  # The value of an option that is not known yet reads as a place.
        places.append(Path())
    has_file = any(place.name == name or os.path.isfile(place / name) for place in places for name in _FILES)
    if has_file or any(word.partition("=")[0] in _OPTIONS for word in unknown):
        early_config.pluginmanager.import_plugin("gaudi_models.plugin")  # It does nothing the second time.
