"""From the logits of each step to the rows that an engine reports."""

from collections.abc import Sequence

from torch import Tensor

from gaudi_models.base.request import Ending
from gaudi_models.engines.protocol import TOP_TOKENS, ForcedRequest, GeneratedRow, ObservedRow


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
            )
        )
    return rows


def _logprobs(logits: Tensor) -> Tensor:
    """On the host, so that being watched adds nothing to what the device runs."""
    return logits.cpu().float().log_softmax(-1)
