"""What befalls a rank. Each enters one as `tests.suite.mishaps:NAME`."""

import contextlib
import os
import signal
import time
from pathlib import Path

import torch

from gaudi_models.engines.native.engine import NativeEngine
from tests.faults import wrapping


def _in_the_last_rank(mishap):
    def observe(original, engine, forced):
        if engine.group.rank == engine.group.size - 1:
            mishap()
        return original(engine, forced)

    return wrapping(NativeEngine, "observe", observe)


def killed():
    return _in_the_last_rank(lambda: os.kill(os.getpid(), signal.SIGKILL))


def hung():
    return _in_the_last_rank(lambda: time.sleep(600))


def out_of_memory():
    return _in_the_last_rank(lambda: torch.empty(2**60, dtype=torch.uint8))


@contextlib.contextmanager
def stuck_on_gemma():
    """While the folder named by STUCK exists, and with a sign left there. Mistral is wrong throughout."""

    def observe(original, engine, forced):
        family, folder = engine.checkpoint.config.family, Path(os.environ["STUCK"])
        if family == "gemma" and folder.exists():
            (folder / "sign").touch()
            time.sleep(600)
        if family == "mistral":
            raise RuntimeError("planted")
        return original(engine, forced)

    with wrapping(NativeEngine, "observe", observe):
        yield
