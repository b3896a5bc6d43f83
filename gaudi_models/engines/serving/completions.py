"""Reading a completions server's answer, in vLLM's layout or llama.cpp's."""

import math
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, StrictFloat, StrictInt, ValidationError

from gaudi_models.base.records import first_problem
from gaudi_models.engines.protocol import CannotError, GeneratedRow
from gaudi_models.engines.serving.omitted import TokenBytes, with_omitted
from gaudi_models.errors import GaudiModelsError

_ID_PREFIX = "token_id:"
_AGREEMENT = 1e-3  # between two figures for one step


def _id(token: Any) -> int:
    if type(token) is int:
        return token
    if not (isinstance(token, str) and token.startswith(_ID_PREFIX)):
        raise ValueError("a token is given as text, as SGLang gives it; judge a recording of such a server")
    return int(token.removeprefix(_ID_PREFIX))


_Token = Annotated[int, BeforeValidator(_id)]
# The chat route has llama.cpp's layout on every server, and vLLM gives the id there in the text's place.
_Id = Annotated[_Token, Field(validation_alias=AliasChoices("id", "token"))]
# JSON has no NaN, and most writers put null in its place.
_NULL_IS_NAN = BeforeValidator(lambda value: math.nan if value is None else value)
_Logprob = Annotated[StrictFloat, _NULL_IS_NAN]


class _Steps(BaseModel):
    """vLLM's layout."""

    tokens: list[_Token]
    top_logprobs: list[Annotated[dict[_Token, _Logprob], Field(min_length=1)]]
    token_logprobs: list[_Logprob] | None = None


class _Candidate(BaseModel):
    id: _Id
    logprob: _Logprob


class _Entry(BaseModel):
    """One step in llama.cpp's layout. Its text takes in that of any omitted tokens before it."""

    id: _Id
    token: str
    bytes: list[Annotated[int, Field(ge=0, le=255)]] | None = None
    logprob: Annotated[StrictFloat | None, _NULL_IS_NAN] = None
    top_logprobs: Annotated[list[_Candidate], Field(min_length=1)]


class _Entries(BaseModel):
    content: list[_Entry]


class _Choice(BaseModel):
    finish_reason: Literal["stop", "length"]
    logprobs: dict[str, Any] | None
    text: str | None = None


class _Usage(BaseModel):
    prompt_tokens: StrictInt | None = None
    completion_tokens: StrictInt | None = None


class _Answer(BaseModel):
    choices: Annotated[list[_Choice], Field(min_length=1, max_length=1)]
    usage: _Usage | None = None


def read_completion(
    answer: Any, source: str, token_bytes: Callable[[], TokenBytes] = dict, is_counted: bool = True
) -> GeneratedRow:
    """`token_bytes` is called only if llama.cpp has omitted a token. `is_counted` says whether the usage is its own."""
    try:
        parsed = _Answer.model_validate(answer)
        [choice], usage = parsed.choices, parsed.usage or _Usage()
        if not choice.logprobs:
            raise GaudiModelsError(f"{source} reports no log-probabilities, as TGI does; judge a recording of it")
        if "content" in choice.logprobs:
            entries = _Entries.model_validate(choice.logprobs).content
            tokens, steps = _from_entries(entries, usage.completion_tokens if is_counted else len(entries), token_bytes)
        else:
            tokens, steps = _from_steps(_Steps.model_validate(choice.logprobs))
        if (unread := 0 if usage.completion_tokens is None else usage.completion_tokens - len(tokens)) < 0:
            raise ValueError(f"it lists {len(tokens)} tokens, and its usage counts {usage.completion_tokens}")
        if unread and "content" not in choice.logprobs:
            raise ValueError(f"it lists only {len(tokens)} of its {usage.completion_tokens} tokens")
    except ValueError as error:
        problem = first_problem(error) if isinstance(error, ValidationError) else error
        raise GaudiModelsError(
            f"{source} did not answer with a completion that has log-probabilities by token id ({problem})"
        ) from None
    if "text" in choice.model_fields_set and choice.text is None:
        raise GaudiModelsError(f"{source} answered with null for its text")
    reason = "unknown" if unread else choice.finish_reason
    return GeneratedRow(tokens, steps, reason, choice.text, usage.prompt_tokens, unread)


def read_echo(answer: Any, source: str, prompt: list[int]) -> list[dict[int, float]]:
    """Returns what the server lists at each of the prompt's tokens but the first, which nothing predicts."""
    try:
        logprobs = _Answer.model_validate(answer).choices[0].logprobs or {}
        lists = {name: each[1 : len(prompt)] for name, each in logprobs.items() if isinstance(each, list)}
        if not (lists.get("tokens") and any(lists.get("top_logprobs", []))):
            raise CannotError(f"it gives no log-probabilities for a prompt: {source} ignores `echo`")
        tokens, steps = _from_steps(_Steps.model_validate(lists))
        if tokens != prompt[1:]:
            raise ValueError("it echoes other tokens than it was sent")
        if not all(token in step for token, step in zip(tokens, steps, strict=True)):
            raise ValueError("a token of the prompt has no log-probability")
    except ValueError as error:
        problem = first_problem(error) if isinstance(error, ValidationError) else error
        raise GaudiModelsError(
            f"{source} did not echo the prompt's log-probabilities by token id ({problem})"
        ) from None
    return steps


def _from_steps(steps: _Steps) -> tuple[list[int], list[dict[int, float]]]:
    own = [None] * len(steps.tokens) if steps.token_logprobs is None else steps.token_logprobs
    if not len(steps.tokens) == len(steps.top_logprobs) == len(own):
        raise ValueError("tokens, token_logprobs and top_logprobs differ in length")
    return steps.tokens, list(map(_with_own, steps.top_logprobs, steps.tokens, own))


def _from_entries(
    entries: list[_Entry], generated: int | None, token_bytes: Callable[[], TokenBytes]
) -> tuple[list[int], list[dict[int, float]]]:
    if generated is None:
        raise ValueError("usage.completion_tokens is missing")
    steps = [_with_own({top.id: top.logprob for top in each.top_logprobs}, each.id, each.logprob) for each in entries]
    if len(entries) >= generated:
        return [each.id for each in entries], steps
    texts = [(each.id, each.token.encode() if each.bytes is None else bytes(each.bytes)) for each in entries]
    tokens, tops = [], []
    for run, step in zip(with_omitted(texts, generated, token_bytes()), steps, strict=False):
        tokens += run
        tops += [*({} for _ in run[:-1]), step]
    return tokens, tops


def _with_own(top: dict[int, float], token: int, own: float | None) -> dict[int, float]:
    """Adds the chosen token's own figure, so that it is judged too."""
    if own is None:
        return top
    if token in top and math.isfinite(own + top[token]) and not math.isclose(own, top[token], abs_tol=_AGREEMENT):
        raise ValueError(f"token {token} has the log-probability {own:.4g}, and {top[token]:.4g} in the list")
    if token not in top and own > min(top.values()) + _AGREEMENT:
        raise ValueError(f"token {token} has the log-probability {own:.4g}, and the list of the likeliest lacks it")
    return top if token in top and not math.isfinite(top[token]) else top | {token: own}
