"""The rows of a CSV or TSV file. What can be read in two ways is an error that says how to settle it."""

import csv
import io
import re
from pathlib import Path
from typing import Any

from gaudi_models.base.files import read_with_plain_newlines
from gaudi_models.errors import GaudiModelsError
from gaudi_models.inputs.prompt_columns import is_header, names_prompts

_Lines = dict[int, list[str]]  # the cells of each row that has any, by the line where it starts


def table_rows(path: Path, column: str | None) -> dict[int, dict[str, str]]:
    """By line number."""
    lines = _lines(path)
    if not lines:
        return {}
    first = min(lines)
    header = [cell.strip() for cell in lines.pop(first)]
    if not (column in header if column else is_header(header)):
        wanted = f"the column {column!r}" if column else "a column such as 'prompt'"
        raise GaudiModelsError(
            f"{path}, line {first}: {header!r:.200} does not name {wanted}, and the first line must be the header; "
            "add one, remove any title above it, or name its column of prompts with --column_name"
        )
    if twice := next((name for name in header if name and header.count(name) > 1), None):
        raise GaudiModelsError(f"{path}, line {first}: two columns are named {twice!r}; rename one")
    for number, cells in lines.items():
        if flaw := _flaw(cells, header):
            raise GaudiModelsError(f"{path}, line {number}: {flaw}")
    return {number: dict(zip(header, cells, strict=True)) for number, cells in lines.items()}


def _flaw(cells: list[str], header: list[str]) -> str | None:
    if len(cells) != len(header):
        counts = f"the row has {len(cells)} fields, and the header has {len(header)}"
        return f"{counts}; give each row every field, and put quotes around a text with a separator or a line break"
    if any(cell.strip() and not name for cell, name in zip(cells[1:], header[1:], strict=True)):  # not pandas' index
        return "a column has no name; the first line must be the header, with no title above"
    if [cell.strip() for cell in cells] == header or all(names_prompts(cell.strip()) for cell in cells):
        return "this is a header too; the first line must be the only one, with no title above"
    return None


def _lines(path: Path) -> _Lines:
    text = read_with_plain_newlines(path)
    heading = text.lstrip("\n").partition("\n")[0]
    delimiter = "\t" if path.suffix.lower() == ".tsv" else max(",;\t", key=heading.count)
    if declared := re.fullmatch(r"sep=(.)", heading):  # as Excel reads it
        delimiter, text = declared[1], text.replace(heading, "", 1)
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    dialect = {"delimiter": delimiter, "skipinitialspace": f"{delimiter} " in heading}
    if delimiter != "\t":
        return _split(text, path, **dialect)
    # Spreadsheets quote the fields of a TSV file, while scripts write a quote as any other character.
    literal = _split(text, path, quoting=csv.QUOTE_NONE, **dialect)
    try:
        quoted = _split(text, path, **dialect)
    except GaudiModelsError:
        return literal
    swallowed = literal.keys() - quoted.keys()
    if swallowed and len(set(map(len, literal.values()))) == 1:
        start = max(number for number in (1, *quoted) if number <= min(swallowed))
        raise GaudiModelsError(
            f"{path}, line {start}: a quote opens here and closes on a later line, which may be one row or several; "
            "save the prompts as .csv or .jsonl"
        )
    return quoted


def _split(text: str, path: Path, **dialect: Any) -> _Lines:
    reader, lines, start = csv.reader(io.StringIO(text), strict=True, **dialect), {}, 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                lines[start] = cells
            start = reader.line_num + 1
    except csv.Error as error:
        advice = "put quotes around the whole text, and double each quote inside it"
        raise GaudiModelsError(f"{path}, line {start}: {error}; {advice}") from error
    return lines
