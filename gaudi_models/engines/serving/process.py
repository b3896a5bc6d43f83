"""A server's process: starting it on loopback, waiting for it, and stopping it with all its children."""

import atexit
import contextlib
import re
import shlex
import socket
import subprocess
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import psutil

from gaudi_models.base.files import prepare_folder
from gaudi_models.engines.protocol import Server
from gaudi_models.engines.serving.connection import Connection
from gaudi_models.errors import GaudiModelsError

_HOST = "127.0.0.1"
_STOPPING_SECONDS = 15
_LOG_BYTES = 200_000


class ServerProcess:
    """It stays in its rank's process group, which is killed when the rank or its parent ends in any way."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str], like: Server, log: Path) -> None:
        with socket.create_server((_HOST, 0)) as probe:
            port = probe.getsockname()[1]
        self.log, self.connection = log, Connection(replace(like, base_url=f"http://{_HOST}:{port}/v1"), is_own=True)
        words = [*command, "--host", _HOST, "--port", str(port)]
        prepare_folder(log.parent)
        with log.open("w", encoding="utf-8") as file:
            print(shlex.join(words), file=file, flush=True)
            self._process = psutil.Popen(words, env=environment, stdin=subprocess.DEVNULL, stdout=file, stderr=file)
        atexit.register(self.stop)

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def wait_until_up(self) -> None:
        """The case's own timeout bounds the wait."""
        while not self.connection.look_at("/v1/models"):
            if not self.is_running:
                raise GaudiModelsError("; ".join(["the server did not start", *self.last_words()]))
            time.sleep(0.5)

    def said_since(self, start: int) -> str:
        """`start` is an earlier size of the log."""
        with self.log.open("rb") as file:
            file.seek(max(0, start))
            return file.read().decode(errors="replace")

    def complaints(self) -> str:
        """Returns the end of the log, less the warnings."""
        lines = self.said_since(self.log.stat().st_size - _LOG_BYTES).splitlines()
        return "\n".join(line for line in lines if not re.search(r"\bWARNING ", line))

    def last_words(self) -> list[str]:
        """The first exception in a log is mostly the cause of the others."""
        error = re.search(r"\b(?:\w*Error|error): .{1,300}", self.complaints())
        return [*([f"it says {error[0]!r}"] if error else []), f"its log is {self.log}"]

    def stop(self) -> None:
        atexit.unregister(self.stop)
        family = [self._process]
        with contextlib.suppress(psutil.Error):
            family += self._process.children(recursive=True)
            self._process.terminate()  # It then releases its cards.
        for process in psutil.wait_procs(family, _STOPPING_SECONDS)[1]:
            with contextlib.suppress(psutil.Error):
                process.kill()
