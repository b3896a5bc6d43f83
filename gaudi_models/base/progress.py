"""Showing long work: as a bar on a terminal, and as a line now and then in a log."""

import functools
import os
import sys
from collections.abc import Callable, Iterable
from typing import Any

_SECONDS_BETWEEN_LINES = 30
_PAUSES, _LINE = ("delay", "mininterval", "maxinterval"), "{desc}: {n_fmt} of {total_fmt} after {elapsed}"
# For other libraries' bars; tqdm reads these as it is imported. lm-eval overrules the first, and so gets lines.
NO_BARS = {"TQDM_DISABLE": "1", "TQDM_BAR_FORMAT": f"{_LINE}\n"}
NO_BARS |= {f"TQDM_{name.upper()}": str(_SECONDS_BETWEEN_LINES) for name in _PAUSES}


def keep_bars_out_of_logs() -> None:
    os.environ.update({} if sys.stderr.isatty() else NO_BARS)


def progress(items: Iterable[Any] | None, label: str, quiet: bool = False, **settings: Any) -> Any:
    """Returns a tqdm. `settings` are its keywords."""
    from tqdm import tqdm

    if sys.stderr.isatty():
        return tqdm(items, label, leave=False, disable=quiet, **settings)
    pause = dict.fromkeys(_PAUSES, _SECONDS_BETWEEN_LINES)
    return _lines()(items, label, disable=quiet, position=0, bar_format=_LINE, **settings | pause)


@functools.cache
def _lines() -> Any:
    """There is one such class, since tqdm starts a thread for each that never ends."""
    from tqdm import tqdm

    class Lines(tqdm):
        @staticmethod
        def status_printer(file: Any) -> Callable[[str], None]:
            return lambda line: print(line, file=file, flush=True)

    return Lines
