"""The reference's rows for any requests. Stored rows serve where they can, and the others are computed once."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from gaudi_models.base.request import Request, ending_of
from gaudi_models.suite.reference.passes import greedy_tokens
from gaudi_models.suite.reference.rows import ReferenceModel, Row, usual_shifts
from gaudi_models.suite.store.formats import ReferenceRequest, ReferenceRow

_NOISE_STEPS = 32  # A new prompt's noise is measured on this many, however few are then judged.
_BATCH_ROWS, _BATCH_TOKENS = 8, 2**12  # Padding counts, so a long prompt runs alone.
_MOST_KEPT = 2**20  # Tokens of earlier requests stay in memory up to this count.
_TOKENS_A_STEP = 64  # A step's figures take the memory of about this many tokens.

Measure = Callable[[list[list[int]], int], list[ReferenceRow]]  # from prompts and a count of steps


def in_batches(prompts: Sequence[list[int]], steps: int) -> Iterator[list[list[int]]]:
    batch: list[list[int]] = []
    for prompt in prompts:
        width = max(map(len, [*batch, prompt])) + steps
        if batch and (len(batch) == _BATCH_ROWS or width * (len(batch) + 1) > _BATCH_TOKENS):
            yield batch
            batch = []
        batch.append(prompt)
    yield batch


def measure_rows(
    reference: ReferenceModel, precision: str, prompts: list[list[int]], steps: int, positions: int | None
) -> list[ReferenceRow]:
    """Continues each prompt for at least `steps`, past any stop token."""

    def continue_all(batch: list[list[int]], model: Any) -> list[Row]:
        room = positions - max(map(len, batch)) if positions else _NOISE_STEPS
        return list(map(Row, batch, greedy_tokens(model, batch, max(steps, min(_NOISE_STEPS, room)))))

    batches = reference.run("generating", continue_all, list(in_batches(sorted(prompts, key=len), steps)))
    rows = [row for batch in batches for row in batch]
    reference.measure(rows, {precision: usual_shifts(precision)})
    return [row.finish("", "length") for row in rows]


class ExactRows:
    def __init__(self, measure: Measure) -> None:
        self._measure = measure
        self._new: dict[tuple[int, ...], ReferenceRow] = {}  # by prompt

    def of(
        self, requests: Sequence[Request], workloads: Sequence[list[ReferenceRequest]]
    ) -> tuple[ReferenceRequest, list[list[ReferenceRow]]]:
        """Noise is pooled with that of the nearest of the `workloads`, since a few steps may be quiet."""
        prompts = {tuple(prompt) for request in requests for prompt in request.prompts}
        if sum(len(prompt) + _TOKENS_A_STEP * len(row.token_ids) for prompt, row in self._new.items()) > _MOST_KEPT:
            self._new = {}

        def rows_of(workload: list[ReferenceRequest]) -> list[ReferenceRow]:
            return [row for stored in workload for row in stored.rows]

        def served_by(workload: list[ReferenceRequest]) -> set[tuple[int, ...]]:
            return {prompt for prompt in prompts if any(_follows(row, list(prompt)) for row in rows_of(workload))}

        home = max(workloads, key=lambda each: len(served_by(each)))
        stored = rows_of(home)

        def known(prompt: list[int], request: Request) -> ReferenceRow | None:
            return row_for(prompt, request, filter(None, [*stored, self._new.get(tuple(prompt))]))

        missing = {tuple(prompt) for each in requests for prompt in each.prompts if not known(prompt, each)}
        if missing:
            rows = self._measure(sorted(map(list, missing)), max(each.max_new_tokens for each in requests))
            self._new |= {tuple(row.prompt_token_ids): row for row in rows}
        asked = [[row for prompt in each.prompts if (row := known(prompt, each))] for each in requests]
        new = [row for prompt in sorted(prompts - served_by(home)) if (row := self._new.get(prompt))]
        return replace(home[0], conversations=[], rows=[*stored, *new]), asked


def row_for(prompt: list[int], request: Request, rows: Iterable[ReferenceRow]) -> ReferenceRow | None:
    """Returns what follows the prompt in one of the rows, as it ends under this request's budget and stop tokens."""
    for row in (row for row in rows if _follows(row, prompt)):
        start = len(prompt) - len(row.prompt_token_ids)
        tokens, reason = ending_of(row.token_ids[start : start + request.max_new_tokens], request.stop_token_ids)
        if reason == "stop" or len(tokens) == request.max_new_tokens:
            return row.part(start, start + len(tokens), reason)
    return None


def _follows(row: ReferenceRow, prompt: list[int]) -> bool:
    """A generated text serves any start of it. Any other row serves its own prompt, since its rope may hang on that."""
    own = row.prompt_token_ids
    return prompt == own or (len(own) == 1 and (own + row.token_ids[: len(prompt) - 1]) == prompt)
