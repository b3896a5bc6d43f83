"""Streams and events. Every op has ended when it returns, so they order nothing, and no race between them shows."""

import contextlib
from typing import Any

from gaudi_models.runtime.emulator.card import CARD


class Event:
    def __init__(self, enable_timing: bool = False) -> None:
        pass

    def record(self, stream: Any = None) -> None:
        CARD.mark_step()

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        CARD.wait("an event's synchronize()")


class Stream:
    def __init__(self, device: Any = None, priority: int = 0) -> None:
        pass

    def wait_stream(self, stream: "Stream") -> None:
        CARD.mark_step()

    def wait_event(self, event: Event) -> None:
        pass

    def synchronize(self) -> None:
        CARD.wait("a stream's synchronize()")


_DEFAULT = Stream()


def current_stream(device: Any = None) -> Stream:
    return _DEFAULT


def stream(stream: Stream | None) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()
