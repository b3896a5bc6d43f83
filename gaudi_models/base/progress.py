"""Showing long work: as a bar on a terminal, and as a line now and then in a log."""

import functools
import os
import sys
from collections.abc import Callable, Iterable
from typing import Any

NO_BARS = {"TQDM_DISABLE": "1"}  # for other libraries' bars; tqdm reads it when it is imported
_SECONDS_BETWEEN_LINES = 30


def keep_bars_out_of_logs() -> None:
    os.environ.update({} if sys.stderr.isatty() else NO_BARS)


def progress(items: Iterable[Any] | None, label: str, quiet: bool = False, **settings: Any) -> Any:
    """Returns a tqdm. `settings` are its keywords."""
    from tqdm import tqdm

    if sys.stderr.isatty():
        return tqdm(items, label, leave=False, disable=quiet, **settings)
    pause = dict.fromkeys(("delay", "mininterval", "maxinterval"), _SECONDS_BETWEEN_LINES)
    layout = "{desc}: {n_fmt} of {total_fmt} after {elapsed}"
    return _lines()(items, label, disable=quiet, position=0, bar_format=layout, **settings | pause)


@functools.cache
def _lines() -> Any:
    """There is one such class, since tqdm starts a thread for each that never ends."""
    from tqdm import tqdm

    class Lines(tqdm):
        @staticmethod
        def status_printer(file: Any) -> Callable[[str], None]:
            return lambda line: print(line, file=file, flush=True)

    return Lines
