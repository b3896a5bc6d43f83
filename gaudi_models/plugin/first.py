"""A run's first step, taken before any conftest.py or library can fail to import and leave the last report green."""

import argparse
import os
import shlex
from pathlib import Path
from typing import Any

import pytest

from gaudi_models.base.files import REPORTS_VARIABLE
from gaudi_models.base.progress import keep_bars_out_of_logs
from gaudi_models.report.folder import mark_before_pytest

_ONLY_LISTING = (
    "plan collectonly help version markers showfixtures show_fixtures_per_test setuponly setupplan cacheshow"
)


def runs_tests(option: argparse.Namespace) -> bool:
    return not any(getattr(option, name, None) for name in _ONLY_LISTING.split())


def default_report_folder(config: pytest.Config) -> Path:
    return Path(os.environ.get(REPORTS_VARIABLE) or config.rootpath / "reports")


def pytest_addoption(pluginmanager: Any) -> None:
    """The first hook that a plugin gets. Only pytest's own options have been read."""
    keep_bars_out_of_logs()
    config = pluginmanager.get_plugin("pytestconfig")
    if runs_tests(config.known_args_namespace) and "PYTEST_XDIST_WORKER" not in os.environ:
        added = [*config.getini("addopts"), *shlex.split(os.environ.get("PYTEST_ADDOPTS", ""))]
        mark_before_pytest([f"--report-dir={default_report_folder(config)}", *added, *config.invocation_params.args])
