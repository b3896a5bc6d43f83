"""Starting ranks on this host, and making sure that they end."""

import contextlib
import io
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

RENDEZVOUS_VARIABLE = "GAUDI_MODELS_RENDEZVOUS"
SCRATCH_VARIABLE = "GAUDI_MODELS_RANK_SCRATCH"  # a folder that goes when the ranks do
USERS_PATH_VARIABLE = "GAUDI_MODELS_USERS_PATH"  # PYTHONPATH as the user set it
RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
_PACKAGE = Path(__file__).parent.parent
_PARENT_VARIABLE = "GAUDI_MODELS_PARENT"
_LAST_WORDS_SECONDS = 5
_LOOPBACK = dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo0" if sys.platform == "darwin" else "lo")


def launched_world_size() -> int:
    """As deepspeed, torchrun and LocalRanks all announce it."""
    return int(os.environ.get("WORLD_SIZE", 1)) if "RANK" in os.environ else 1


def on_one_host() -> bool:
    """As torchrun and deepspeed each announce it."""
    return (os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE")) == str(launched_world_size())


def keep_to_loopback_on_one_host() -> None:
    os.environ.update(_LOOPBACK if on_one_host() else {})


@contextlib.contextmanager
def interrupted_by_sigterm() -> Iterator[None]:
    """As by Ctrl-C, so that ranks are ended, folders removed and reports written."""
    with contextlib.ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            restore.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler))
        yield


def threads_for(ranks: int) -> int:
    """One rank's share of the cores, which pytest-xdist's workers share too."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, cores // (ranks * int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))))


def show_package(folder: Path, path: str) -> str:
    """Returns a PYTHONPATH that adds this copy of the package to `path`, and none of the libraries beside it."""
    (folder / _PACKAGE.name).symlink_to(_PACKAGE)
    return os.pathsep.join(filter(None, [str(folder), path]))


def end_with_parent() -> None:
    """In a rank that LocalRanks started: die with the parent, even one that was killed outright."""
    parent = os.environ.pop(_PARENT_VARIABLE, None)

    def watch(pid: int) -> None:
        while os.getppid() == pid:
            time.sleep(0.2)
        shutil.rmtree(os.environ[SCRATCH_VARIABLE], ignore_errors=True)
        os.killpg(0, signal.SIGKILL)

    if parent:
        threading.Thread(target=watch, args=(int(parent),), daemon=True).start()


class LocalRanks:
    """`python ARGUMENTS` once per rank. They meet through a file, so there is no port to collide on."""

    def __init__(
        self,
        arguments: Sequence[str],
        size: int,
        environment: Mapping[str, str],
        streams: Callable[[int, Path], dict[str, Any]] = lambda rank, folder: {},
        python: str = "",
    ) -> None:
        """Another `python` has its own libraries, and is shown this copy of the package alone."""
        self._scratch = tempfile.TemporaryDirectory(prefix="gaudi-models-ranks-")
        self.folder = Path(self._scratch.name)
        self.processes: list[subprocess.Popen[bytes]] = []
        shared = {
            "OMP_NUM_THREADS": str(threads_for(size)),
            USERS_PATH_VARIABLE: os.environ.get("PYTHONPATH", ""),
            **os.environ,
            **environment,
            **_LOOPBACK,
            "WORLD_SIZE": str(size),
            "LOCAL_WORLD_SIZE": str(size),
            RENDEZVOUS_VARIABLE: f"file://{self.folder / 'rendezvous'}",
            SCRATCH_VARIABLE: str(self.folder),
            _PARENT_VARIABLE: str(os.getpid()),
        }
        try:
            if python:
                shared["PYTHONPATH"] = show_package(self.folder, shared.get("PYTHONPATH", ""))
                shared["PATH"] = os.pathsep.join([os.path.dirname(python), shared["PATH"]])
            for rank in range(size):
                variables = shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
                # A session of its own, so that ending a rank ends its compiler processes too.
                redirects = streams(rank, self.folder)
                command = [python or sys.executable, *arguments]
                self.processes.append(subprocess.Popen(command, env=variables, start_new_session=True, **redirects))
                for stream in redirects.values():
                    if isinstance(stream, io.IOBase):
                        stream.close()  # the rank has its own copy
        except BaseException:
            self.close()
            raise

    def wait(self) -> tuple[int, int]:
        """Until all have succeeded or one has failed; returns that one's rank and exit status."""
        while True:
            statuses = [process.poll() for process in self.processes]
            if any(statuses):
                # The others mostly fail too, and rank 0 should have its say before it is ended.
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self.processes[0].wait(_LAST_WORDS_SECONDS)
                failures = [(rank, status) for rank, p in enumerate(self.processes) if (status := p.poll())]
                return min(failures, key=lambda failure: failure[1] > 0)  # a killed rank is the cause
            if None not in statuses:
                return 0, 0
            time.sleep(0.05)

    def close(self, patience: float = 0) -> None:
        """Kills the ranks that have not left after `patience` seconds."""
        deadline = time.monotonic() + patience
        while time.monotonic() < deadline and any(process.poll() is None for process in self.processes):
            time.sleep(0.05)
        for process in self.processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        for process in self.processes:
            process.wait()
        self.processes = []
        self._scratch.cleanup()
