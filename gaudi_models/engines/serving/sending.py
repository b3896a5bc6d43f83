"""Sending waves of calls, and noticing a server that hangs."""

import itertools
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from concurrent import futures
from dataclasses import dataclass, field, replace
from typing import Any

from gaudi_models.base.traffic import Call, Wave
from gaudi_models.engines.protocol import Profile, Reply, ServerFailure
from gaudi_models.engines.serving.bodies import body_of, route_of
from gaudi_models.engines.serving.connection import Connection
from gaudi_models.engines.serving.metrics import read_metrics
from gaudi_models.engines.serving.omitted import TokenBytes
from gaudi_models.engines.serving.replies import read_reply

_SECONDS_A_PIECE = 0.02  # what stands in for a piece of an answer that is not streamed
_TOKENS_A_TIMEOUT = 2048  # A longer prompt may take longer to read.


class _Leader:
    """How far the answer to a wave's first call has come."""

    def __init__(self, streams: bool) -> None:
        self._streams, self._pieces, self._changed = streams, 0.0, threading.Condition()

    def reached(self, pieces: float) -> None:
        with self._changed:
            self._pieces = pieces
            self._changed.notify_all()

    def wait_for(self, pieces: int) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._pieces >= pieces, None if self._streams else pieces * _SECONDS_A_PIECE)


@dataclass(frozen=True)
class Sender:
    connection: Connection
    profile: Profile
    token_bytes: Callable[[], TokenBytes] = dict
    sent: list[Wave] = field(default_factory=list)  # the latest traffic, as far as it has gone; copies share it

    def send(self, waves: Sequence[Wave], after_each: Callable[[], None] = lambda: None) -> list[list[Reply]]:
        salt, replies = uuid.uuid4().hex, []
        self.sent.clear()
        for wave in waves:
            self.sent.append(wave)
            replies.append(self._send_wave(wave, f"wave {len(self.sent)}", salt))
            after_each()
        return replies

    def ask(self, call: Call) -> Reply:
        return self.send([Wave([call])])[0][0]

    def follow_with(self, call: Call) -> None:
        """Sends one more wave, as part of the latest traffic."""
        self.sent.append(wave := Wave([call]))
        self._send_wave(wave, "after the last wave", uuid.uuid4().hex)

    def _send_wave(self, wave: Wave, name: str, salt: str) -> list[Reply]:
        leader, threads = _Leader(wave.calls[0].streams), futures.ThreadPoolExecutor(wave.at_once or len(wave.calls))

        def serve(number: int, call: Call) -> Reply:
            try:
                if number > 1:
                    leader.wait_for(call.after)
                return self._reply(call, salt, leader.reached if number == 1 else lambda _: None)
            except ServerFailure as error:
                raise type(error)(f"{name}, request {number}: {error}") from None
            finally:
                if number == 1:
                    leader.reached(float("inf"))

        try:
            pending = list(map(threads.submit, itertools.repeat(serve), itertools.count(1), wave.calls))
            self._wait(pending, name, max(len(call.prompt) for call in wave.calls))
            return [each.result() for each in pending]
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def _wait(self, pending: list[futures.Future[Reply]], name: str, longest: int) -> None:
        """A request may wait behind others. The server hangs only if it answers none and its counters stand still."""
        seconds = self.connection.server.timeout * max(1, longest / _TOKENS_A_TIMEOUT)
        self.connection.last_heard, metrics = time.monotonic(), None
        while True:
            done, left = futures.wait(pending, seconds / 2, futures.FIRST_EXCEPTION)
            for failed in (each for each in pending if each in done and each.exception()):
                failed.result()
            if not left:
                return
            earlier, metrics = metrics, read_metrics(self.connection)
            if earlier and earlier != metrics:
                self.connection.last_heard = time.monotonic()
            if time.monotonic() - self.connection.last_heard > seconds:
                raise self.connection.failure(
                    f"{name}: the server hangs, with {len(left)} of {len(pending)} requests unanswered and no sign "
                    f"of work for {seconds:g} s; if it is only slow, raise --server-timeout"
                )

    def _reply(self, call: Call, salt: str, reached: Callable[[int], None]) -> Reply:
        times: list[float] = []

        def hear(piece: Any) -> bool:
            if isinstance(piece, dict) and piece.get("choices"):
                times.append(time.perf_counter() - sent)
                reached(len(times))
            return not 0 < call.cancelled_at <= len(times)

        body, sent = body_of(call, self.profile, salt), time.perf_counter()
        answer = self.connection.ask(route_of(call), body, hear)
        if isinstance(answer, list) and not call.cancelled_at and not any(map(_ends, answer)):
            raise self.connection.failure("the server broke off its stream")
        reply = read_reply(call, answer, self.connection.server.base_url, self.token_bytes)
        self.connection.was_healthy = True
        return replace(reply, times=times, sent=sent)


def _ends(piece: Any) -> bool:
    choices = piece.get("choices") if isinstance(piece, dict) else None
    return any(isinstance(each, dict) and each.get("finish_reason") for each in choices or ())
