"""From a server's wrong row to its likely cause, and to what a script can check without the reference."""

from statistics import fmean
from typing import Any

from torch import Tensor

from gaudi_models.base.distance import distances
from gaudi_models.engines.recording import RecordedRow
from gaudi_models.engines.serving.script import Expected
from gaudi_models.suite.gates.outputs.rows import RowVerdict
from gaudi_models.suite.reference.passes import score
from gaudi_models.suite.reference.suspects import WrongRow, cause_of

_STEPS = 16  # from the first bad one
_COMPARED = 5  # tokens
_EXPLAINED = 0.1  # A cause leaves at most this share of the error.


def examine(model: Any, row: RecordedRow, verdict: RowVerdict, bos: int | None) -> tuple[str | None, Expected]:
    """Returns the cause, if one is found, and the reference's figures at the row's worst step."""
    assert verdict.finding
    tokens = row.token_ids[: verdict.finding.step + _STEPS]
    tops = [(step, top) for step, top in enumerate(row.top_logprobs[: len(tokens)]) if top]

    def error(exact: Tensor) -> float:
        found = (distances(exact[step, list(top)], list(top.values()), row.precision) for step, top in tops)
        return fmean(list(map(float, found)) or [0.0])

    exact = score(model, row.prompt_token_ids, tokens)[0]
    tolerated = min(verdict.mean_limit, _EXPLAINED * error(exact))
    cause = cause_of(WrongRow(row.prompt_token_ids, tokens, error, tolerated), model, bos) if tolerated < 1e9 else None

    def likeliest(step: int) -> list[tuple[int, float]]:
        values, ids = exact[step].topk(_COMPARED)
        return list(zip(ids.tolist(), values.tolist(), strict=True))

    def gap(step: int, top: dict[int, float]) -> float:
        return max(abs(top.get(token, min(value, *top.values())) - value) for token, value in likeliest(step))

    # A later step is reached again only if the server repeats its earlier choices.
    size, step = max(((gap(*each), each[0]) for each in tops if each[0] <= verdict.finding.step), default=(0.0, 0))
    return cause, Expected(tokens[:step], likeliest(step), size / 2 if size < 1e9 else 1.0)
