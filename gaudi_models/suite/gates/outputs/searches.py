"""Gate 1 for a search or a penalty: were these the tokens to choose? The replay has judged the numbers behind them."""

from collections.abc import Iterator, Sequence
from typing import Any

from gaudi_models.base.request import Request
from gaudi_models.suite.reference.search import searched_tokens, shaken

_SHAKES = 16


def broken_penalties(request: Request, answers: Sequence[list[int]]) -> Iterator[str]:
    """What must hold in any precision."""
    if not (penalties := request.penalties):
        return
    stops = request.stop_token_ids
    for row, (prompt, tokens) in enumerate(zip(request.answered_prompts, answers, strict=True), 1):
        text = (*prompt, *tokens)
        for word in (word for word in penalties.bad_words if len(word) > 1 or word[0] not in stops):
            if any(text[:end][-len(word) :] == word for end in range(len(prompt) + 1, len(text) + 1)):
                yield f"row {row} holds the bad word {list(word)}"
        if written := set(tokens) & set(penalties.suppressed):
            yield f"row {row} holds the suppressed token {min(written)}"
        if tokens[-1] in stops and len(tokens) <= penalties.min_new_tokens:
            yield f"row {row} stopped after {len(tokens)} tokens, and min_new_tokens is {penalties.min_new_tokens}"


def wrong_answers(model: Any, request: Request, answers: Sequence[list[int]], error: float) -> Iterator[str]:
    """In fp32. A prompt is excused if an `error` that the numbers are allowed can change the reference's own answer."""
    count = request.answers_per_prompt
    for index, prompt in enumerate(request.prompts):
        found, wanted = list(answers[index * count : (index + 1) * count]), searched_tokens(model, request, prompt)
        if found == wanted:
            continue
        with shaken(model, error):
            if all(searched_tokens(model, request, prompt) == wanted for _ in range(_SHAKES)):
                one, other = next(pair for pair in zip(found, wanted, strict=True) if pair[0] != pair[1])
                yield f"prompt {index + 1} is answered with {one}, and by the reference with {other}"
