"""Markdown in which what a user or a model wrote stays text."""

import re
from collections.abc import Iterable, Sequence

from gaudi_models.base.files import printable


def text(words: str) -> str:
    """An underscore inside a word is no markup, and case ids are full of them."""
    one_line = printable(words).replace("\n", "\\n")
    return re.sub(r"[\\`*\[\]<>|~&#$@!]|(?<![^\W_])_|_(?![^\W_])|:(?=//)", lambda found: f"\\{found[0]}", one_line)


def code_block(lines: str) -> list[str]:
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", lines)), default=0))
    return [fence, printable(lines), fence]


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    def line(cells: Sequence[object]) -> str:
        return "| " + " | ".join(text(str(cell)) for cell in cells) + " |"

    return ["", line(header), "|" + "---|" * len(header), *map(line, rows), ""]
