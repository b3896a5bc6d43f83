"""Scoring with any engine that can be given tokens. It runs the same steps as when it generates."""

from collections import defaultdict

from gaudi_models.base.progress import progress
from gaudi_models.base.request import Request
from gaudi_models.engines.protocol import Engine, ForcedRequest, ObservedRow, ScoredRow, ScoreRequest
from gaudi_models.errors import GaudiModelsError


def score_by_forcing(engine: Engine, request: ScoreRequest) -> list[ScoredRow]:
    # A batch has one length of continuation, so no row runs past its end and over the model's last position.
    alike = defaultdict(list)
    for index, (_, tokens) in sorted(enumerate(request.pairs), key=lambda numbered: len(numbered[1][0])):
        alike[len(tokens)].append(index)
    rows = dict.fromkeys(alike.pop(0, []), ScoredRow(0.0, True))
    size = request.batch_size
    batches = [each[start : start + size] for each in alike.values() for start in range(0, len(each), size)]
    for batch in progress(batches, "Scoring", request.quiet):
        forced = _forced(request, batch)
        rows.update(zip(batch, map(_scored, forced.watched, engine.observe(forced).rows), strict=True))
    return [rows[index] for index in range(len(request.pairs))]


def _forced(request: ScoreRequest, batch: list[int]) -> ForcedRequest:
    """Each step watches its own token first."""
    contexts, tokens = map(list, zip(*(request.pairs[index] for index in batch), strict=True))
    watched = [
        [[token, *(request.watched[index][step] if request.watched else [])] for step, token in enumerate(row)]
        for index, row in zip(batch, tokens, strict=True)
    ]
    return ForcedRequest(Request(contexts, len(tokens[0])), tokens, watched, request.top)


def _scored(watched: list[list[int]], row: ObservedRow) -> ScoredRow:
    if len(row.logprobs) != len(watched):
        raise GaudiModelsError(f"the engine was given {len(watched)} tokens, and scored {len(row.logprobs)}")
    listed = [
        top | dict(zip(tokens[1:], values[1:], strict=True))
        for top, tokens, values in zip(row.top_logprobs, watched, row.logprobs, strict=False)
    ]
    return ScoredRow(sum(step[0] for step in row.logprobs), row.chosen == [step[0] for step in watched], listed)
