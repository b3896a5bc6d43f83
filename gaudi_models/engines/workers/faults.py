"""A fault put into the ranks on purpose, to see a gate go red or to try triage."""

import os
import pkgutil
import sys
from typing import Any

from gaudi_models.errors import OptionError, first_line

FAULT_FLAG: dict[str, Any] = {
    "metavar": "MODULE:FUNCTION",
    "help": "a context manager that each rank enters around its work, to put a fault in",
}


def checked_fault(name: str | None) -> str | None:
    """A misspelt one would crash the ranks, and so pass for a regression."""
    if name:
        if os.getcwd() not in sys.path:  # the ranks inherit the path
            sys.path.append(os.getcwd())
        try:
            pkgutil.resolve_name(name)
        except Exception as error:  # the user's module may raise anything
            raise OptionError(f"--plant: cannot import {name} ({first_line(error)})") from error
    return name or None
