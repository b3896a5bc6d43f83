"""The reference's rows for any requests. Stored rows serve where they can, and the others are computed once."""

from collections.abc import Callable, Iterator, Sequence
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

        def rows_of(workload: list[ReferenceRequest]) -> dict[tuple[int, ...], ReferenceRow]:
            return {tuple(row.prompt_token_ids): row for stored in workload for row in stored.rows}

        home = max(workloads, key=lambda each: len(prompts & rows_of(each).keys()))
        stored = rows_of(home)

        def known(prompt: list[int], request: Request) -> ReferenceRow | None:
            rows = filter(None, (stored.get(tuple(prompt)), self._new.get(tuple(prompt))))
            return next(filter(None, (_as_asked(row, request) for row in rows)), None)

        missing = {tuple(prompt) for each in requests for prompt in each.prompts if not known(prompt, each)}
        if missing:
            rows = self._measure(sorted(map(list, missing)), max(each.max_new_tokens for each in requests))
            self._new |= {tuple(row.prompt_token_ids): row for row in rows}
        asked = [[row for prompt in each.prompts if (row := known(prompt, each))] for each in requests]
        new = [row for prompt in sorted(prompts - stored.keys()) if (row := self._new.get(prompt))]
        return replace(home[0], conversations=[], rows=[*stored.values(), *new]), asked


def _as_asked(row: ReferenceRow, request: Request) -> ReferenceRow | None:
    """The row as it ends under this request's budget and stop tokens, if enough of it is known."""
    tokens, reason = ending_of(row.token_ids[: request.max_new_tokens], request.stop_token_ids)
    if reason == "length" and len(tokens) < request.max_new_tokens:
        return None
    steps = len(tokens)
    return replace(
        row,
        token_ids=tokens,
        top_logprobs=row.top_logprobs[:steps],
        finish_reason=reason,
        noise={name: replace(noise, routing=noise.routing[:steps]) for name, noise in row.noise.items()},
    )
