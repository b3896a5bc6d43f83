"""From whatever a call is answered with, whole or in pieces, on either route, to a `Reply`."""

from collections.abc import Callable
from typing import Any

from pydantic import BaseModel, Field, StrictInt, ValidationError

from gaudi_models.base.records import first_problem
from gaudi_models.base.traffic import Call
from gaudi_models.engines.protocol import GeneratedRow, Reply
from gaudi_models.engines.serving.completions import read_completion, read_echo
from gaudi_models.engines.serving.omitted import TokenBytes
from gaudi_models.errors import GaudiModelsError


class _Message(BaseModel):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[Any] | None = None

    @property
    def is_parsed(self) -> bool:
        """Whether the server has cut the text into parts, and dropped the marks between them."""
        return bool(self.reasoning or self.reasoning_content or self.tool_calls)


class _Choice(BaseModel):
    index: int = 0
    text: str | None = None
    message: _Message | None = None
    delta: _Message | None = None
    logprobs: dict[str, Any] | None = None
    finish_reason: str | None = None
    prompt_token_ids: list[StrictInt] | None = None


class _Details(BaseModel):
    cached_tokens: int | None = None


class _Usage(BaseModel):
    prompt_tokens: StrictInt | None = None
    completion_tokens: StrictInt | None = None
    prompt_tokens_details: _Details | None = None


class _Piece(BaseModel):
    choices: list[_Choice] = Field(default_factory=list)
    usage: _Usage | None = None
    prompt_token_ids: list[StrictInt] | None = None


def read_reply(call: Call, answer: Any, source: str, token_bytes: Callable[[], TokenBytes]) -> Reply:
    """`answer` is a list if it was streamed."""
    if call.echoes:
        return Reply([GeneratedRow(call.prompt[1:], read_echo(answer, source, call.prompt), "length")])
    is_streamed = isinstance(answer, list)
    try:
        pieces = list(map(_Piece.model_validate, answer if is_streamed else [answer]))
    except ValidationError as error:
        raise GaudiModelsError(f"{source} did not answer with a completion ({first_problem(error)})") from None
    choices = [choice for piece in pieces for choice in piece.choices]
    usage = next((piece.usage for piece in reversed(pieces) if piece.usage), _Usage())
    prompts = [each.prompt_token_ids for each in (*pieces, *choices)]  # type: ignore[attr-defined]
    if is_streamed:
        parts = [[each for each in choices if each.index == index] for index in sorted({c.index for c in choices})]
    else:
        parts = [[choice] for choice in choices]
    rows = [
        _row(call, _joined(each), usage, len(parts), source, token_bytes) for each in parts if not call.cancelled_at
    ]
    cached = usage.prompt_tokens_details.cached_tokens if usage.prompt_tokens_details else None
    return Reply(rows, next(filter(None, prompts), None), cached, usage.completion_tokens)


def _joined(parts: list[_Choice]) -> dict[str, Any]:
    """Returns one answer as the completions route gives it whole."""
    logprobs: dict[str, list[Any]] = {}
    for name, values in (item for part in parts for item in (part.logprobs or {}).items()):
        if isinstance(values, list):
            logprobs.setdefault(name, []).extend(values)
    ending = next((part.finish_reason for part in reversed(parts) if part.finish_reason), None)
    joined: dict[str, Any] = {"logprobs": logprobs, "finish_reason": ending}
    if messages := [message for part in parts if (message := part.message or part.delta)]:
        if not any(each.is_parsed for each in messages):
            joined["text"] = "".join(each.content or "" for each in messages)
    elif texts := [part.text for part in parts if "text" in part.model_fields_set]:
        joined["text"] = "".join(filter(None, texts)) if any(each is not None for each in texts) else None
    return joined


def _row(
    call: Call, choice: dict[str, Any], usage: _Usage, count: int, source: str, token_bytes: Callable[[], TokenBytes]
) -> GeneratedRow:
    """The usage counts the new tokens of all `count` answers together."""
    tokens = usage.completion_tokens if count == 1 else None
    if not call.listed:
        return GeneratedRow([], [], str(choice["finish_reason"]), choice.get("text"), usage.prompt_tokens, tokens or 0)
    alone = {"choices": [choice], "usage": {"prompt_tokens": usage.prompt_tokens, "completion_tokens": tokens}}
    return read_completion(alone, source, token_bytes, is_counted=count == 1)
