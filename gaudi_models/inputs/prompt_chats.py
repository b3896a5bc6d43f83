"""A row of a prompt file that holds a chat, in OpenAI's form or ShareGPT's."""

import json
from typing import Any

from gaudi_models.errors import GaudiModelsError

CHAT_COLUMNS = ("messages", "conversation", "conversations")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and ("role" in value or {"from", "value"} <= value.keys())


def messages_of(value: Any, place: str) -> list[dict[str, Any]]:
    """Returns the messages as a chat template takes them. A table's cell holds them as JSON."""
    messages = _decoded(value, f"{place}: a chat")
    if not isinstance(messages, list) or not messages or not all(map(is_message, messages)):
        raise GaudiModelsError(f'{place}: a chat must be a list of {{"role", "content"}} messages')
    return [_message(each, f"{place}, message {number}") for number, each in enumerate(messages, 1)]


def tools_of(value: Any, place: str) -> list[Any] | None:
    tools = _decoded(value or None, f"{place}: the tools")
    if tools and not (isinstance(tools, list) and all(isinstance(each, dict) for each in tools)):
        raise GaudiModelsError(f"{place}: the tools must be a list of objects")
    return tools or None


def _decoded(cell: Any, what: str) -> Any:
    try:
        return json.loads(cell) if isinstance(cell, str) else cell
    except (ValueError, RecursionError) as error:
        raise GaudiModelsError(f"{what} must be written as JSON ({error})") from error


def _message(given: dict[str, Any], place: str) -> dict[str, Any]:
    if "role" not in given:
        given = {"role": _SHAREGPT_ROLES.get(str(given["from"]), given["from"]), "content": given["value"]}
    content = given.get("content")
    if isinstance(content, list):
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise GaudiModelsError(f"{place} has a part that is not text, and only a model's text side is judged")
        content = "\n".join(part["text"] for part in content)  # vLLM joins the parts in this way.
    if content is None and given.get("tool_calls"):
        content = ""
    if not isinstance(given["role"], str) or not isinstance(content, str):
        raise GaudiModelsError(f'{place} needs a "role" and a "content" that are text')
    # Parquet gives every message every key.
    return {key: value for key, value in given.items() if value is not None} | {"content": content}
