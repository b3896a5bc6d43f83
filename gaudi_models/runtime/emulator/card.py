"""The card's state: what it is, its memory, and what it has been asked to compile and run."""

import os
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

from gaudi_models.base.options import EMULATED_CARDS
from gaudi_models.errors import Rule, first_broken
from gaudi_models.runtime.backends.hpu.quirks import release_number


class CardError(RuntimeError):
    """Something that a Gaudi refuses, or gets wrong without a word."""


class NotEmulated(CardError):
    """Something that a Gaudi may well do. It says nothing against the caller."""

    def __str__(self) -> str:
        return f"the emulated card lacks {self.args[0]}"


class Unconfirmed(CardError):
    """A call of a kernel that its published tests and callers leave open."""


def require(op: str, *rules: Rule) -> None:
    if message := first_broken(*rules):
        raise Unconfirmed(f"{op}: {message}")


class Operation(NamedTuple):
    """One call, as a graph keeps it."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: list[Any]  # one for each tensor returned: the memory that it was given, or None for a view


@dataclass
class Tally:
    compilations: int = 0
    launches: int = 0  # of a compiled unit: a lazy graph, a replay, a compiled region or one eager op
    waits: int = 0  # times that the host stood still until the card had caught up


class Card:
    def __init__(self) -> None:
        self.name, self.release, self.capacity = "", "", 0
        self.release_number: tuple[int, ...] = ()
        self.lazy = self.guest = self.only_compiles = False
        self.recompute = True
        self.in_use = self.peak = 0
        self.tally = Tally()
        self.graphs_compiled = 0  # The bridge's metric leaves out the single ops of eager mode.
        self.fallbacks: Counter[str] = Counter()
        self.ops_on_the_cpu: list[str] = []
        self.tape: list[Operation] | None = None  # while a graph is captured
        self.in_region = False  # while a compiled region runs
        self.on_compilation: Callable[[], None] | None = None
        self._compiled: set[int] = set()
        self._queued: int | None = None
        self._busy = False

    def insert(self, card: str, release: str) -> None:
        self.name, self.capacity = card.upper(), EMULATED_CARDS[card]
        self.release, self.release_number = release, release_number(release)
        self.ops_on_the_cpu = os.environ.get("PT_HPU_PLACE_ON_CPU", "").split(",")
        self._compiled.clear()
        self._queued = None

    def issue(self, signature: Hashable, view: bool = False) -> None:
        """Lazy mode compiles all the ops between two step marks as one graph; eager mode compiles each op."""
        if self.lazy:
            self._queued = hash((self._queued, signature))
        elif not (view or self.in_region):
            self.launch(None if self.guest else signature, is_graph=False)

    def mark_step(self) -> None:
        if self._queued is not None:
            queued, self._queued = self._queued, None
            self.launch(queued)

    def launch(self, signature: Hashable | None = None, is_graph: bool = True) -> None:
        """Without a signature: a replay, which compiles nothing."""
        if signature is not None and (key := hash(signature)) not in self._compiled:
            self._compiled.add(key)
            self.tally.compilations += 1
            self.graphs_compiled += is_graph
            if is_graph and self.on_compilation:
                self.on_compilation()
        self.tally.launches += 1
        self._busy = True

    def wait(self, why: str) -> None:
        if self.tape is not None:
            raise CardError(f"{why} while a graph is captured: a replay would keep this one result for ever")
        self.mark_step()
        self.tally.waits += self._busy
        self._busy = False


# A process has one card, as it has on the hardware.
CARD = Card()
