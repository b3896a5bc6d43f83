"""From a server's wrong row to its likely cause, and to what a script can check without the reference."""

import math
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
# A cause leaves no more than the row's limit or the first share of its error, and never more than the second.
_EXPLAINED = 0.03, 0.25


def examine(model: Any, row: RecordedRow, verdict: RowVerdict, bos: int | None) -> tuple[str | None, Expected]:
    """Returns the cause, if one is found, and the reference's figures at the row's worst step."""
    assert verdict.finding
    tokens = row.token_ids[: verdict.finding.step + _STEPS]
    tops = [(step, top) for step, top in enumerate(row.top_logprobs[: len(tokens)]) if top]

    def error(exact: Tensor) -> float:
        found = (distances(exact[step, list(top)], list(top.values()), row.precision) for step, top in tops)
        return fmean(list(map(float, found)) or [0.0])

    exact = score(model, row.prompt_token_ids, tokens)[0]
    least, most = (share * error(exact) for share in _EXPLAINED)
    tolerated = min(max(verdict.mean_limit, least), most)
    cause = (
        cause_of(WrongRow(row.prompt_token_ids, tokens, error, tolerated), model, bos) if math.isfinite(most) else None
    )

    def likeliest(step: int) -> list[tuple[int, float]]:
        values, ids = exact[step].topk(_COMPARED)
        return list(zip(ids.tolist(), values.tolist(), strict=True))

    def gap(step: int, top: dict[int, float]) -> float:
        return max(abs(top.get(token, min(value, *top.values())) - value) for token, value in likeliest(step))

    # A later step is reached again only if the server repeats its earlier choices.
    size, step = max(((gap(*each), each[0]) for each in tops if each[0] <= verdict.finding.step), default=(0.0, 0))
    return cause, Expected(tokens[:step], likeliest(step), size / 2 if math.isfinite(size) else 1.0)
