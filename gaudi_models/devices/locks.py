"""A lock for each card, so that two workers or two runs never open the same one.

The kernel drops a lock with its process, so a killed run leaves none behind.
"""

import contextlib
import fcntl
import logging
import os
import time
from collections.abc import Sequence
from pathlib import Path

from gaudi_models.errors import DeviceError

logger = logging.getLogger(__name__)

FOLDER_VARIABLE = "GAUDI_MODELS_LOCKS"
_DEFAULT_FOLDER = "/tmp/gaudi-models-cards"  # not TMPDIR, which differs from user to user
_WAIT_SECONDS = 4 * 3600


class CardLocks:
    """Takes `count` of `modules`, all at once or none, so that two waiting runs cannot block each other."""

    def __init__(self, modules: Sequence[int], count: int, wait_seconds: float = _WAIT_SECONDS) -> None:
        self._descriptors: list[int] = []
        # Aligned neighbours, such as 0 to 3 or 4 to 7, as Intel's collectives prefer.
        groups = [modules[start : start + count] for start in range(0, len(modules) - count + 1, count)]
        if not groups:
            raise DeviceError(f"--device hpu: {count} needed, and this host has {len(modules)}")
        deadline, announced = time.monotonic() + wait_seconds, False
        while (group := next(filter(self._take, groups), None)) is None:
            if time.monotonic() >= deadline:
                raise DeviceError(f"other runs held the cards for {wait_seconds:g} s; {count} must be free at once")
            if not announced:
                logger.warning("waiting for %d free of the cards %s, which other runs hold", count, list(modules))
                announced = True
            time.sleep(0.2)
        self.modules = list(group)

    def close(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.pop())

    def _take(self, group: Sequence[int]) -> bool:
        try:
            for module in group:
                self._descriptors.append(_open_lock_file(module))
                fcntl.flock(self._descriptors[-1], fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.close()
        except OSError as error:
            self.close()
            raise DeviceError(f"cannot lock a card ({error}); set {FOLDER_VARIABLE} to a shared folder") from error
        return bool(self._descriptors)


def _open_lock_file(module: int) -> int:
    """Open to every user, since they all share the cards."""
    folder = Path(os.environ.get(FOLDER_VARIABLE) or _DEFAULT_FOLDER)
    with contextlib.suppress(FileExistsError):
        folder.mkdir(parents=True)
        folder.chmod(0o1777)
    path = folder / f"module{module}.lock"
    with contextlib.suppress(FileExistsError):
        path.touch(exist_ok=False)
        path.chmod(0o644)
    return os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
