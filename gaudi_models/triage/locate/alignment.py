"""Which token of which row sits in each slot of a pass, whatever an engine pads, trims or runs again."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from gaudi_models.base.request import Request
from gaudi_models.errors import GaudiModelsError
from gaudi_models.suite.reference.forward import running


class Span(NamedTuple):
    """One row's tokens in one pass."""

    batch: int
    row: int
    positions: range  # in the row, which has no padding
    first_slot: int
    new: int  # how many of them, at the end, no earlier pass has run

    def slot(self, position: int) -> int:
        return self.first_slot + position - self.positions.start


class Alignment(Protocol):
    def follow(self, tokens: list[list[int]]) -> list[Span]:
        """`tokens` is what the next pass gives to the embedding."""


class Copies:
    """The reference: each row of its batch is a copy of one text, run whole or piece by piece."""

    def __init__(self) -> None:
        self._done = 0

    def follow(self, tokens: list[list[int]]) -> list[Span]:
        span = running.get()
        positions = range(span.start, span.end) if span else range(len(tokens[0]))
        new, self._done = positions.stop - self._done, positions.stop  # LongRoPE reads a text's start a second time.
        return [Span(copy, copy, positions, 0, new) for copy in range(len(tokens))]


class RequestRows:
    """An engine: each pass takes every row, or one row, a step further."""

    def __init__(self, request: Request) -> None:
        self._prompts, self._width = request.prompts, request.prompt_width
        self._passes = [0] * len(request.prompts)
        self._alone = 0  # the row in progress, in an engine that runs one at a time
        self.padding = [0] * len(request.prompts)  # as the engine really laid it out

    def follow(self, tokens: list[list[int]]) -> list[Span]:
        if len(tokens) == len(self._prompts):
            return [self._span(row, row, slots) for row, slots in enumerate(tokens)]
        if len(tokens) > 1:
            raise GaudiModelsError(f"it runs {len(self._prompts)} prompts as a batch of {len(tokens)}")
        if self._passes[self._alone] and self._prompts[self._alone + 1 : self._alone + 2] == tokens:
            self._alone += 1
        return [self._span(0, self._alone, tokens[0])]

    def _span(self, batch: int, row: int, slots: list[int]) -> Span:
        prompt, done = self._prompts[row], self._passes[row]
        self._passes[row] += 1
        end = len(prompt) + done
        if done and len(slots) == 1:
            return Span(batch, row, range(end - 1, end), 0, 1)
        self.padding[row] = _find(prompt, slots, likeliest=self._width - len(prompt))
        return Span(batch, row, range(end), self.padding[row], 1 if done else end)


class ScoredRows(RequestRows):
    """An engine that scores: it runs each prompt once, in any order and in batches of its own."""

    def follow(self, tokens: list[list[int]]) -> list[Span]:
        spans = []
        for batch, slots in enumerate(tokens):
            # One prompt may be part of another, so the longest is tried first.
            for row, prompt in sorted(enumerate(self._prompts), key=lambda numbered: -len(numbered[1])):
                with contextlib.suppress(GaudiModelsError):
                    start = _find(prompt, slots, likeliest=max(0, len(slots) - len(prompt)))
                    spans.append(Span(batch, row, range(len(prompt)), start, len(prompt)))
                    break
        return spans


def _find(prompt: Sequence[int], slots: Sequence[int], likeliest: int) -> int:
    for start in (likeliest, *range(len(slots) - len(prompt) + 1)):
        if slots[start : start + len(prompt)] == prompt:
            return start
    raise GaudiModelsError("a prompt is not among the tokens that its embedding gets")
