"""From the logits of each step to the rows that an engine reports."""

from collections.abc import Sequence

from torch import Tensor

from gaudi_models.base.request import Ending
from gaudi_models.base.traffic import TOP_TOKENS
from gaudi_models.engines.protocol import ForcedRequest, GeneratedRow, ObservedRow, ScoredRow


def generated_rows(
    logits: Sequence[Tensor], endings: Sequence[Ending], origins: Sequence[list[int]] = ()
) -> list[GeneratedRow]:
    """`logits` has one [B, V] for each step. `origins` has each answer's row at each step, if that changes."""
    origins = origins or [[row] * len(tokens) for row, (tokens, _) in enumerate(endings)]
    tops = [_logprobs(step).topk(min(TOP_TOKENS, step.shape[-1])) for step in logits]
    return [
        GeneratedRow(
            tokens,
            [
                dict(zip(ids[row].tolist(), values[row].tolist(), strict=True))
                for row, (values, ids) in zip(rows, tops, strict=False)
            ],
            reason,
        )
        for rows, (tokens, reason) in zip(origins, endings, strict=True)
    ]


def observed_rows(
    forced: ForcedRequest, logits: Sequence[Tensor], chosen: Sequence[Tensor], endings: Sequence[Ending]
) -> list[ObservedRow]:
    steps = [(_logprobs(step), tokens.tolist()) for step, tokens in zip(logits, chosen, strict=True)]
    rows = []
    for row, (watched, (tokens, reason)) in enumerate(zip(forced.watched, endings, strict=True)):
        mine = [(logprobs[row], choices[row]) for logprobs, choices in steps[: len(watched)]]
        rows.append(
            ObservedRow(
                token_ids=tokens,
                finish_reason=reason,
                logprobs=[logprobs[ids].tolist() for (logprobs, _), ids in zip(mine, watched, strict=False)],
                chosen=[token for _, token in mine],
                chosen_logprobs=[logprobs[token].item() for logprobs, token in mine],
                top_logprobs=[_listed(logprobs, forced.top) for logprobs, _ in mine if forced.top],
            )
        )
    return rows


def scored_row(logprobs: Tensor, tokens: list[int], top: int, watched: Sequence[list[int]] = ()) -> ScoredRow:
    """`logprobs` [T, V] are those before each of the `tokens`."""
    listed = [_listed(step, top, watched[index] if watched else []) for index, step in enumerate(logprobs)]
    total = logprobs[range(len(tokens)), tokens].double().sum().item()
    return ScoredRow(total, logprobs.argmax(-1).tolist() == tokens, listed)


def _listed(logprobs: Tensor, top: int, more: Sequence[int] = ()) -> dict[int, float]:
    """Greedy decoding's choice comes first, since it may tie with others."""
    ids = [int(logprobs.argmax()), *logprobs.topk(min(top, len(logprobs))).indices.tolist(), *more]
    return dict(zip(ids, logprobs[ids].tolist(), strict=True))


def _logprobs(logits: Tensor) -> Tensor:
    """On the host, so that being watched adds nothing to what the device runs."""
    return logits.cpu().float().log_softmax(-1)
