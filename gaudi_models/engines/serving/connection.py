"""HTTP to one server: its key, retries, and telling its failures from trouble on the way to it."""

import contextlib
import json
import os
import re
import time
from collections.abc import Callable
from typing import Any

import requests

from gaudi_models.engines.protocol import Server, ServerFailure, ServerNaN
from gaudi_models.errors import GaudiModelsError, OptionError, hidden

KEY_VARIABLE = "OPENAI_API_KEY"
_RETRIES = 3
_PAUSE_SECONDS = 0.5  # doubles from one retry to the next
_BUSY, _UNREACHED = 429, (502, 503, 504)
_REFUSED = (400, 404, 405, 422, 501)
_NOT_FINITE = re.compile(r"(?i)out of range float|\bnan\b")
_QUOTED = 300  # characters of a server's complaint
_LOOKING_SECONDS = 10.0
_PATIENCE = 20  # A request may wait this many timeouts behind others, as long as the server is seen to work.


class Refused(GaudiModelsError):
    """The server does not take a request of this kind."""


class _Busy(GaudiModelsError):
    """The same request may be answered the next time."""


class _Unreached(_Busy):
    """The server is down, or the way to it is."""


class Connection:
    def __init__(self, server: Server, is_own: bool = False) -> None:
        """A server that `is_own` was started on this host, so it gets no key and no proxy."""
        self.server, self._is_own = server, is_own
        self._key = "" if is_own else os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise OptionError(f"{KEY_VARIABLE} holds characters that no key has")
        self.was_healthy = False  # whether it has served a completion
        self.last_heard = time.monotonic()

    def look_at(self, route: str) -> str:
        """Returns a page such as /metrics, or nothing. Not every server has one."""
        url = self.server.base_url.removesuffix("/v1") + route
        with contextlib.suppress(requests.RequestException), self._open(url, None, _LOOKING_SECONDS) as reply:
            return reply.text if reply.status_code == 200 else ""
        return ""

    def ask(
        self, route: str, body: dict[str, Any] | None = None, hear: Callable[[Any], bool] = lambda piece: True
    ) -> Any:
        """Returns the answer, or the list of a stream's pieces. `hear` gets each piece, and says whether to go on."""
        for retry in range(_RETRIES):
            with contextlib.suppress(_Busy):
                return self._ask_once(route, body, hear)
            time.sleep(_PAUSE_SECONDS * 2**retry)
        try:
            return self._ask_once(route, body, hear)
        except _Unreached as error:
            raise self.failure(f"the server stopped answering: {error}") from None

    def failure(self, message: str) -> GaudiModelsError:
        """A server that has never worked may be starting, or at another address."""
        return ServerFailure(message) if self.was_healthy else GaudiModelsError(message)

    def quote(self, text: str) -> str:
        """A server may echo the key, or send control characters."""
        return repr(hidden(text, self._key, "***")[:_QUOTED])

    def _open(self, url: str, body: dict[str, Any] | None, seconds: float) -> requests.Response:
        """Each request has its own connection, so that one can be cancelled and none goes stale."""
        headers = {"Connection": "close"} | ({"Authorization": f"Bearer {self._key}"} if self._key else {})
        session, timeout = requests.Session(), (min(seconds, self.server.timeout), seconds)
        session.trust_env = not self._is_own
        return session.request(
            "POST" if body else "GET",
            url,
            json=body,
            headers=headers,
            timeout=timeout,
            allow_redirects=False,
            stream=True,
        )

    def _ask_once(self, route: str, body: dict[str, Any] | None, hear: Callable[[Any], bool]) -> Any:
        url = f"{self.server.base_url}/{route}"
        try:
            with self._open(url, body, self.server.timeout * (_PATIENCE if body else 1)) as reply:
                if reply.status_code != 200:
                    raise self._complaint(url, reply.status_code, reply.text)
                if reply.headers.get("Content-Type", "").startswith("text/event-stream"):
                    return self._pieces(url, reply, hear)
                return self._parsed(url, reply.content)
        except requests.RequestException as error:
            cause = getattr(error.args[0], "reason", error) if error.args else error
            raise _Unreached(f"no answer from {url} in {_RETRIES + 1} tries: {self.quote(str(cause))}") from None

    def _pieces(self, url: str, reply: requests.Response, hear: Callable[[Any], bool]) -> list[Any]:
        pieces = []
        for line in reply.iter_lines(chunk_size=None):
            if not line.startswith(b"data:"):
                continue
            if (data := line.removeprefix(b"data:").strip()) == b"[DONE]":
                break
            pieces.append(piece := self._parsed(url, data))
            if isinstance(piece, dict) and piece.get("error"):  # The status has been sent by then.
                raise self._complaint(url, 500, json.dumps(piece["error"]))
            if not hear(piece):
                break
        return pieces

    def _parsed(self, url: str, data: bytes) -> Any:
        self.last_heard = time.monotonic()
        try:
            return json.loads(data)
        except ValueError:  # An answer that states no length can break off with no other sign.
            raise _Unreached(f"{url} did not answer in JSON: {self.quote(data.decode(errors='replace'))}") from None

    def _complaint(self, url: str, status: int, text: str) -> GaudiModelsError:
        hint = {401: f"; check {KEY_VARIABLE}", 404: "; does --base-url end in /v1?"}.get(status, "")
        message = f"{url} answered {status}: {self.quote(text)}{hint}"
        if status in (400, 500) and _NOT_FINITE.search(text):  # JSON has no word for it, so vLLM answers thus.
            return ServerNaN(f"the server computes NaN or Inf: {message}")
        if status == 500:
            return self.failure(message)
        kinds = {_BUSY: _Busy} | dict.fromkeys(_UNREACHED, _Unreached) | dict.fromkeys(_REFUSED, Refused)
        return kinds.get(status, GaudiModelsError)(message)
