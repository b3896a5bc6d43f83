"""Rank processes that stay alive from case to case. Only they ever open a device."""

import json
import os
import selectors
import signal
import subprocess
import sys
import time
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from gaudi_models.base.options import EMULATED
from gaudi_models.base.progress import NO_BARS
from gaudi_models.base.records import from_plain, to_plain
from gaudi_models.devices.choosing import Reservation
from gaudi_models.devices.launch import LocalRanks, threads_for
from gaudi_models.engines.protocol import CannotError, ServerFailure, ServerNaN
from gaudi_models.errors import GaudiModelsError, UnavailableError

Result = TypeVar("Result")

_LOG_TAIL_BYTES = 6000
_GRACE_SECONDS = 1.0
_RELEASE_SECONDS = 20.0
# The errors that reach the parent as what they are. A subclass stands before its base.
REFUSALS = {each.__name__: each for each in (ServerNaN, ServerFailure, CannotError, UnavailableError, GaudiModelsError)}


class RankError(GaudiModelsError):
    """A rank died, hung or ran out of memory: that says nothing of the model."""

    def __init__(self, message: str, logs: str) -> None:
        super().__init__(message)
        self.logs = logs


class RankCrash(RankError):
    """The code under test raised an exception."""

    def __init__(self, rank: int, error: str, logs: str) -> None:
        super().__init__(f"rank {rank} raised {error}", logs)
        self.exception = error.partition(":")[0]


class RankPool:
    def __init__(
        self, size: int, device: str = "cpu", hpu_mode: str = "", python: str = "", cards: int = 0, tree: str = ""
    ) -> None:
        """Waits until the cards are free, and holds them until `close`. Without `cards`, each rank has one.

        With `cards`, a rank hands them to a server that it starts. The code in `tree` comes before any other.
        """
        self.size, self.device, self.hpu_mode, self.cards = size, device, hpu_mode, cards or size
        self._log_starts = [0] * size
        # A Gaudi whose process was killed is reset, and cannot be opened meanwhile. A server stops its own workers.
        self._patience = _RELEASE_SECONDS if device == "hpu" or cards else 0
        self._reservation = Reservation(device, self.cards, hpu_mode)
        environment = self._reservation.environment | {
            "PYTHONUNBUFFERED": "1",
            **NO_BARS,
            **dict.fromkeys(("OMP_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS"), str(threads_for(size))),
        }
        if not python:
            environment["PYTHONPATH"] = os.pathsep.join(sys.path)  # a test's own jobs and faults are importable too
        if tree:
            path = environment.get("PYTHONPATH") or os.environ.get("PYTHONPATH")
            environment["PYTHONPATH"] = os.pathsep.join(filter(None, [tree, path]))

        def streams(rank: int, folder: Path) -> dict[str, Any]:
            return _streams(rank, folder) | {"cwd": tree or None}  # `python -m` looks there first.

        self._ranks = LocalRanks(["-m", "gaudi_models.engines.workers.rank"], size, environment, streams, python)

    @property
    def pids(self) -> list[int]:
        return [process.pid for process in self._ranks.processes]

    @property
    def alive(self) -> bool:
        return bool(self.pids) and not self._deaths()

    def call(
        self, job: Callable[..., Result], *arguments: Any, seconds: float, fault: str | None = None
    ) -> list[Result]:
        """Runs `job(*arguments)` on every rank.

        A failure closes the pool, since ranks may be out of step or a card in a bad state. One rank on the CPU
        outlives an exception: starting it again costs more than a case.

        `fault` names a context manager, as `module:function`, that each rank enters around the job.
        """
        *kinds, result_type = typing.get_type_hints(job).values()
        order = {
            "job": f"{job.__module__}:{job.__name__}",
            "arguments": list(map(to_plain, arguments, kinds)),
            "fault": fault,
        }
        self._log_starts = [_log_path(self._ranks.folder, rank).stat().st_size for rank in range(self.size)]
        try:
            replies = self._exchange(json.dumps(order).encode() + b"\n", seconds)
        except BaseException as error:
            if not (isinstance(error, RankCrash) and self.size == 1 and self.device in ("cpu", EMULATED)):
                self.close()
            raise
        return [from_plain(result_type, reply) for reply in replies]

    def close(self) -> None:
        pipes = [pipe for process in self._ranks.processes for pipe in (process.stdin, process.stdout) if pipe]
        for pipe in pipes:
            pipe.close()  # an idle rank then leaves by itself
        self._ranks.close(self._patience)
        self._reservation.close()

    def _exchange(self, order: bytes, seconds: float) -> list[Any]:
        """Never blocks on one rank, in writing or in reading, so the deadline always holds."""
        deadline = time.monotonic() + seconds
        unsent, received = [order] * self.size, [b""] * self.size
        results: dict[int, Any] = {}
        with selectors.DefaultSelector() as selector:
            for rank, process in enumerate(self._ranks.processes):
                assert process.stdin is not None
                assert process.stdout is not None
                os.set_blocking(process.stdin.fileno(), False)
                selector.register(process.stdin, selectors.EVENT_WRITE, rank)
                selector.register(process.stdout, selectors.EVENT_READ, rank)
            while len(results) < self.size:
                if deaths := self._deaths():
                    raise RankError(deaths, self._logs())
                if time.monotonic() > deadline:
                    raise self._hang([rank for rank in range(self.size) if rank not in results], seconds)
                for key, event in selector.select(0.2):
                    rank = key.data
                    if event == selectors.EVENT_WRITE:
                        unsent[rank] = _write_some(key.fd, unsent[rank])
                        done = not unsent[rank]
                    else:
                        received[rank] += (chunk := os.read(key.fd, 1 << 20))
                        done = not chunk
                        if chunk.endswith(b"\n"):
                            results[rank] = self._unwrap(rank, json.loads(received[rank]))
                    if done:
                        selector.unregister(key.fileobj)
        return [results[rank] for rank in range(self.size)]

    def _unwrap(self, rank: int, reply: dict[str, Any]) -> Any:
        if "result" in reply:
            return reply["result"]
        if reply["kind"] in REFUSALS:
            raise REFUSALS[reply["kind"]](reply["error"])
        if self.size > 1:
            time.sleep(_GRACE_SECONDS)  # a survivor's broken collective can arrive before the death behind it
        if deaths := self._deaths():
            raise RankError(deaths, self._logs())
        if reply["kind"] == "memory":
            raise RankError(f"rank {rank} raised {reply['error']}", self._logs())
        raise RankCrash(rank, reply["error"], self._logs())

    def _hang(self, silent: list[int], seconds: float) -> RankError:
        for process in self._ranks.processes:
            process.send_signal(signal.SIGUSR1)  # each rank logs where it is
        time.sleep(_GRACE_SECONDS)
        return RankError(f"no answer within {seconds:g} s from rank {', '.join(map(str, silent))}", self._logs())

    def _deaths(self) -> str:
        statuses = [(rank, process.poll()) for rank, process in enumerate(self._ranks.processes)]
        return "; ".join(
            f"rank {rank} " + (f"was killed by signal {-status}" if status < 0 else f"exited with status {status}")
            for rank, status in statuses
            if status is not None
        )

    def _logs(self) -> str:
        parts = []
        for rank, start in enumerate(self._log_starts):
            text = _log_path(self._ranks.folder, rank).read_bytes()[start:][-_LOG_TAIL_BYTES:]
            parts.append(f"--- log of rank {rank} ---\n{text.decode(errors='replace').strip() or '(empty)'}")
        return "\n".join(parts)


def _log_path(folder: Path, rank: int) -> Path:
    return folder / f"rank{rank}.log"


def _streams(rank: int, folder: Path) -> dict[str, Any]:
    return {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": _log_path(folder, rank).open("ab")}


def _write_some(descriptor: int, data: bytes) -> bytes:
    """What is still to be written."""
    try:
        return data[os.write(descriptor, data) :]
    except BrokenPipeError:
        return b""  # the rank is dead, which the caller finds out
