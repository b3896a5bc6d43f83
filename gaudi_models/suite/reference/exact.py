"""The reference's rows for any requests. Stored rows serve where they can, and the others are computed once."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from gaudi_models.base.request import Request, ending_of
from gaudi_models.suite.reference.passes import greedy_tokens
from gaudi_models.suite.reference.rows import ReferenceModel, Row, usual_shifts
from gaudi_models.suite.store.formats import ReferenceRequest, ReferenceRow

_NOISE_STEPS = 32  # A new prompt's noise is measured on this many, however few are then judged.


class ExactRows:
    def __init__(self, reference: ReferenceModel, precision: str) -> None:
        self._reference, self._precision = reference, precision
        self._new: dict[tuple[int, ...], ReferenceRow] = {}  # by prompt

    def of(
        self, requests: Sequence[Request], workloads: Sequence[list[ReferenceRequest]]
    ) -> tuple[ReferenceRequest, list[list[ReferenceRow]]]:
        """Noise is pooled with that of the nearest of the `workloads`, since a few steps may be quiet."""
        prompts = {tuple(prompt) for request in requests for prompt in request.prompts}

        def rows_of(workload: list[ReferenceRequest]) -> dict[tuple[int, ...], ReferenceRow]:
            return {tuple(row.prompt_token_ids): row for stored in workload for row in stored.rows}

        home = max(workloads, key=lambda each: len(prompts & rows_of(each).keys()))
        stored = rows_of(home)

        def known(prompt: list[int], request: Request) -> ReferenceRow | None:
            rows = filter(None, (stored.get(tuple(prompt)), self._new.get(tuple(prompt))))
            return next(filter(None, (_as_asked(row, request) for row in rows)), None)

        missing = {tuple(prompt) for each in requests for prompt in each.prompts if not known(prompt, each)}
        self._measure(sorted(missing), max(each.max_new_tokens for each in requests))
        asked = [[row for prompt in each.prompts if (row := known(prompt, each))] for each in requests]
        new = [row for prompt in sorted(prompts - stored.keys()) if (row := self._new.get(prompt))]
        return replace(home[0], conversations=[], rows=[*stored.values(), *new]), asked

    def _measure(self, prompts: list[tuple[int, ...]], steps: int) -> None:
        def continue_all(rows: list[Row], model: Any) -> None:
            texts = greedy_tokens(model, [row.prompt for row in rows], max(steps, _NOISE_STEPS))
            for row, text in zip(rows, texts, strict=True):
                row.tokens = text

        if rows := [Row(list(prompt)) for prompt in prompts]:
            self._reference.run("generating", continue_all, [rows])
            self._reference.measure(rows, {self._precision: usual_shifts(self._precision)})
            self._new |= {tuple(row.prompt): row.finish("", "length") for row in rows}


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
