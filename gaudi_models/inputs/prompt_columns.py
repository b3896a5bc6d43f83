"""Which column of a table, or key of a row, holds the prompts."""

import re
from collections.abc import Sequence
from typing import Any

from gaudi_models.errors import GaudiModelsError
from gaudi_models.inputs.prompt_chats import CHAT_COLUMNS

_SURE = re.compile(r"prompts?|prompt_text", re.IGNORECASE)
_LIKELY = re.compile(r"(text|question|instruction|input|sentence|content|problem)s?|query|queries", re.IGNORECASE)
_IDENTIFIER = re.compile(r"(?i:((\w+[_ .-])|_)?(id|idx|uid|uuid|index|key)|name|no\.?|#|)|[a-z]+I[dD]|Unnamed: \d+")


def names_prompts(name: str) -> bool:
    return bool(_SURE.fullmatch(name) or _LIKELY.fullmatch(name))


def is_header(cells: Sequence[str]) -> bool:
    """Whether a line has a word that people give to columns, and not to prompts."""
    return any(names_prompts(cell) or cell.lower() in ("id", *CHAT_COLUMNS) for cell in cells)


def prompt_column(rows: Sequence[dict[str, Any]], source: str) -> str:
    """The only column that can be meant. `rows` are the first few."""
    names = list(dict.fromkeys(name for row in rows for name in row))
    usable = [name for name in names if not _IDENTIFIER.fullmatch(name)]
    with_words = [name for name in usable if any(_has_letters(row.get(name)) for row in rows)]
    likely = [name for name in usable if _LIKELY.fullmatch(name) and any(row.get(name) for row in rows)]
    # A list of messages may be what is meant, and a name with spaces may be the first prompt of a table with no header.
    has_lists = any(isinstance(value, list | dict) for row in rows for value in row.values())
    unnamed = [] if has_lists or any(" " in name for name in with_words) else with_words
    if len(found := list(filter(_SURE.fullmatch, names)) or likely or unnamed) != 1:
        raise GaudiModelsError(
            f"{source}: cannot tell which of the columns {names!r:.300} holds the prompts; name it with --column_name"
        )
    return found[0]


def _has_letters(value: Any) -> bool:
    """A table's numbers are text too."""
    return isinstance(value, str) and any(map(str.isalpha, value))
