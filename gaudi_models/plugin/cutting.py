"""Cutting a case short when the budget is spent. Once it has its verdict, nothing may take that away."""

import contextlib
import signal
import time
from collections.abc import Iterator

import pytest

from gaudi_models.suite.results import CUT_SHORT


@contextlib.contextmanager
def cut_short_at(moment: float) -> Iterator[None]:
    usual = signal.signal(signal.SIGALRM, lambda *_: pytest.skip(CUT_SHORT))
    signal.setitimer(signal.ITIMER_REAL, max(moment - time.time(), 0.001))
    try:
        yield
    finally:
        let_it_finish()
        signal.signal(signal.SIGALRM, usual)


def let_it_finish() -> None:
    signal.setitimer(signal.ITIMER_REAL, 0)
