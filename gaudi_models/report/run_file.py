"""The record of one run, and its file."""

from pathlib import Path
from typing import Any

from gaudi_models.base.records import read_record, write_record
from gaudi_models.report.folder import RUN_FILE, RUN_FORMAT, RUN_VERSION
from gaudi_models.suite.results import Run


def read_run(path: Path) -> Run:
    """`path` is the file, or a report's folder."""
    return read_record(path / RUN_FILE if path.is_dir() else path, Run, RUN_FORMAT, RUN_VERSION, {1: _from_version_1})


def _from_version_1(values: dict[str, Any]) -> dict[str, Any]:
    """It counted no rows and recorded no inputs, so it is never resumed."""
    return values | {"inputs": {}}


def write_run(path: Path, run: Run) -> None:
    write_record(path, run, RUN_FORMAT, RUN_VERSION)
