"""The prompts and chats that a user brings to be judged."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from gaudi_models.base.files import read_json
from gaudi_models.errors import GaudiModelsError
from gaudi_models.inputs.prompt_chats import CHAT_COLUMNS, is_message, messages_of, tools_of
from gaudi_models.inputs.prompt_sources import STRUCTURED, column_of, file_rows, text_of
from gaudi_models.inputs.text import Conversation, encode, render_chat

NEW_TOKENS = 32
_SYSTEM_COLUMNS = ("system", "system_prompt")
_NOT_READ = (".xlsx", ".xls", ".ods", ".yaml", ".yml")  # They would be taken for plain text.


@dataclass(frozen=True)
class Prompt:
    place: str  # in its file, such as "line 3"
    content: str | Conversation
    tools: list[Any] | None = None

    def token_ids(self, tokenizer: Any) -> list[int]:
        if isinstance(self.content, str):
            return encode(tokenizer, self.content)
        return encode(tokenizer, render_chat(tokenizer, self.content, self.tools), templated=True)


@dataclass(frozen=True)
class PromptFile:
    path: str
    column: str | None = None
    as_chats: bool = False  # whether each plain prompt becomes a user's turn
    max_new_tokens: int = NEW_TOKENS

    @cached_property
    def prompts(self) -> list[Prompt]:
        """The file is read once, so that a whole run judges the same prompts."""
        path = Path(self.path).expanduser()
        if path.suffix.lower() in _NOT_READ:
            raise GaudiModelsError(f"{path}: a {path.suffix} file is not read; save it as .txt, .jsonl or .csv")
        # A blank line is no prompt. An object with an empty prompt is an error, so that none is passed over.
        rows = [(place, _request_in(row)) for place, row in self._rows(path) if not isinstance(row, str) or row.strip()]
        if not rows:
            raise GaudiModelsError(f"{path} holds no prompt")
        if path.suffix.lower() not in STRUCTURED and all(_is_a_json_object(row) for _, row in rows):
            raise GaudiModelsError(f"{path}: every line is a JSON object; name it .jsonl to have them read as such")
        if not self.column and all(is_message(row) and "content" in row for _, row in rows):
            rows = [(rows[0][0], [row for _, row in rows])]  # The file is one chat.
        column = self.column or column_of(
            [_but_system(row) for _, row in rows if self._chat_in(row) is None], str(path)
        )
        return [self._prompt(place, row, column if isinstance(row, dict) else self.column) for place, row in rows]

    @property
    def digest(self) -> str:
        """Covers what is asked, and not where the file lies."""
        return hashlib.sha256(ascii((self.prompts, self.max_new_tokens)).encode()).hexdigest()[:16]

    def _rows(self, path: Path) -> Iterable[tuple[str, Any]]:
        if path.suffix.lower() == ".json" and isinstance(whole := read_json(path), dict) and self._chat_in(whole):
            return [("row 1", whole)]
        return file_rows(path, self.column)

    def _chat_in(self, row: Any) -> Any:
        if not isinstance(row, dict):
            return row if isinstance(row, list) else None
        for name, value in row.items():
            holds_chat = name.lower() in CHAT_COLUMNS or (isinstance(value, list) and any(map(is_message, value)))
            if (
                value not in (None, "")
                and holds_chat
                and (name == self.column if self.column else _may_hold_a_chat(name))
            ):
                return value
        return None

    def _prompt(self, place: str, row: Any, column: str | None) -> Prompt:
        where, cells = f"{self.path}: {place}", row if isinstance(row, dict) else {}
        system = next((cells[name] for name in cells if name.lower() in _SYSTEM_COLUMNS and name != column), None)
        system = system.strip() and system if isinstance(system, str) else system
        if (chat := self._chat_in(row)) is None:
            text = text_of(place, row, column, self.path)
            if not (self.as_chats or system):
                return Prompt(place, text)
            chat = [{"role": "user", "content": text}]
        messages = messages_of(chat, where)
        if system and messages[0]["role"] != "system":
            messages = messages_of([{"role": "system", "content": system}], where) + messages
        return Prompt(place, messages, tools_of(cells.get("tools"), where))


def _is_a_json_object(line: str) -> bool:
    try:
        return isinstance(json.loads(line), dict)
    except (ValueError, RecursionError):
        return False


def _but_system(row: Any) -> Any:
    return {name: row[name] for name in row if name.lower() not in _SYSTEM_COLUMNS} if isinstance(row, dict) else row


def _may_hold_a_chat(name: str) -> bool:
    return name.lower() in (*CHAT_COLUMNS, "prompt", "input")


def _request_in(row: Any) -> Any:
    """A line of OpenAI's batch format holds its request under `body`."""
    return row["body"] if isinstance(row, dict) and isinstance(row.get("body"), dict) else row
