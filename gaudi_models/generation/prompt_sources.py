"""Prompts from a file, or from a dataset on the hub."""

import csv
import io
import itertools
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from gaudi_models.errors import GaudiModelsError, UnavailableError, first_line
from gaudi_models.extras import require_extra
from gaudi_models.files import read_json, read_json_lines, read_with_plain_newlines

_SPLITS = ("test", "validation", "train")


def prompts_from_file(path: Path, column: str | None, most: int | None) -> list[str]:
    return _texts(_file_rows(path), str(path), column, most)


def prompts_from_dataset(name: str, column: str | None, most: int | None, token: str | None) -> list[str]:
    """A file, a folder that `datasets` reads, or a hub name."""
    if (path := Path(name).expanduser()).is_file():
        return prompts_from_file(path, column, most)
    require_extra("eval", "--dataset_name")
    import datasets

    try:
        splits = datasets.load_dataset(str(path) if path.is_dir() else name, token=token)
    except Exception as error:  # datasets passes on whatever its HTTP library raises
        raise UnavailableError(f"{name} is not a file, and datasets cannot load it ({first_line(error)})") from error
    return _texts(splits[next(each for each in (*_SPLITS, *splits) if each in splits)], name, column, most)


def _file_rows(path: Path) -> Iterable[Any]:
    kind = path.suffix.lower()
    if kind in (".jsonl", ".ndjson"):
        return read_json_lines(path)
    if kind == ".json":
        if not isinstance(rows := read_json(path), list):
            raise GaudiModelsError(f"{path}: expected a list of texts, or of objects")
        return rows
    if kind == ".parquet":
        require_extra("eval", "a Parquet file")
        import pyarrow.parquet

        try:
            return pyarrow.parquet.read_table(path).to_pylist()
        except (OSError, ValueError) as error:
            raise GaudiModelsError(f"{path} cannot be read as Parquet ({first_line(error)})") from error
    text = read_with_plain_newlines(path)
    return _table_rows(text.lstrip("\n"), path) if kind in (".csv", ".tsv") else text.split("\n")


def _table_rows(text: str, path: Path) -> list[dict[str, str]]:
    delimiter = "\t" if path.suffix.lower() == ".tsv" else max(",;\t", key=text.partition("\n")[0].count)
    if declared := re.match(r"sep=(.)\n+", text):  # as Excel reads it
        delimiter, text = declared[1], text[declared.end() :]
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    reader = csv.DictReader(io.StringIO(text), delimiter=delimiter, strict=delimiter != "\t")
    try:
        rows = list(reader)
    except csv.Error as error:
        raise GaudiModelsError(f"{path}, line {reader.line_num}: {error}") from error
    if (wide := next((number for number, row in enumerate(rows, 1) if None in row), None)) is not None:
        raise GaudiModelsError(f"{path}: row {wide} has more fields than the header; put its text in quotes")
    if "" in (reader.fieldnames or ())[1:] and any(row[""] for row in rows):  # pandas leaves the first one unnamed
        raise GaudiModelsError(f"{path}: a column has no name; the first line must be the header, with no title above")
    return [row for row in rows if any(value and value.strip() for value in row.values())]


def _has_letters(value: Any) -> bool:
    """A table's numbers are text too."""
    return isinstance(value, str) and any(map(str.isalpha, value))


def _texts(rows: Iterable[Any], source: str, column: str | None, most: int | None) -> list[str]:
    def text_of(number: int, row: Any) -> str:
        nonlocal column
        if isinstance(row, dict):
            column = column or next((name for name, value in row.items() if _has_letters(value)), None)
            if not isinstance(row.get(column), str):
                wanted = f"the column {column!r}" if column else "any column"
                raise GaudiModelsError(f"{source}: row {number} has no text in {wanted}; it has {list(row)}")
            return row[column]
        if not isinstance(row, str):
            raise GaudiModelsError(f"{source}: row {number} is neither text nor an object")
        if column and row.strip():
            raise GaudiModelsError(f"{source}: row {number} is plain text, so it has no column {column!r}")
        return row

    texts = list(itertools.islice(filter(str.strip, itertools.starmap(text_of, enumerate(rows, 1))), most))
    if not texts:
        raise GaudiModelsError(f"{source} holds no prompt")
    return texts
