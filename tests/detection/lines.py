"""Noting which lines of our model code a case runs. It is entered in the ranks as a fault is."""

import contextlib
import inspect
import os
import sys
from pathlib import Path

FOLDER_VARIABLE = "GAUDI_MODELS_LINES"


@contextlib.contextmanager
def noted():
    seen = set()

    def each_line(frame, event, _):
        seen.add((frame.f_code.co_filename, frame.f_lineno))
        return each_line

    def each_call(frame, *rest):
        name, is_function = frame.f_code.co_filename, frame.f_code.co_flags & inspect.CO_OPTIMIZED
        is_ours = "gaudi_models/runtime/" in name and "/emulator/" not in name
        return each_line(frame, *rest) if is_ours and is_function else None

    sys.settrace(each_call)
    try:
        yield
    finally:
        sys.settrace(None)
        files = [(name.rpartition("/runtime/")[2], line) for name, line in seen]
        with Path(os.environ[FOLDER_VARIABLE], str(os.getpid())).open("a") as notes:
            notes.writelines(f"{name} {name}:{line}\n" for name, line in files)


def collected():
    """Returns the files and lines that the ranks have noted since the last call."""
    lines = set()
    for path in Path(os.environ[FOLDER_VARIABLE]).iterdir():
        lines.update(path.read_text().split())
        path.unlink()
    return sorted(lines)
