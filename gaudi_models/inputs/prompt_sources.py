"""Prompts from a file, or from a dataset on the hub."""

import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from gaudi_models.base.files import numbered_json_lines, read_json, read_with_plain_newlines
from gaudi_models.errors import GaudiModelsError, UnavailableError, first_line, require_extra
from gaudi_models.inputs.prompt_columns import prompt_column
from gaudi_models.inputs.prompt_tables import table_rows

_SPLITS = ("test", "validation", "train")
_TABLES = (".csv", ".tsv")
STRUCTURED = (".jsonl", ".ndjson", ".json", ".parquet", *_TABLES)  # Any other file has a prompt on each line.
_SAMPLE = 100  # rows that show what each column holds
_Rows = Iterable[tuple[str, Any]]  # each with the words that say where it is


def prompts_from_file(path: Path, column: str | None, most: int | None) -> list[str]:
    return _texts(file_rows(path, column), str(path), column, most)


def prompts_from_dataset(name: str, column: str | None, most: int | None, token: str | None) -> list[str]:
    """A file, a folder that `datasets` reads, or a hub name."""
    if (path := Path(name).expanduser()).is_file():
        return prompts_from_file(path, column, most)
    require_extra("eval", "--dataset_name")
    import datasets

    try:
        source = str(path) if path.is_dir() else name
        splits: Any = datasets.load_dataset_builder(source).config.data_files if path.is_dir() else None
        files = [file for split in (splits or {}).values() for file in split]
        if not (has_tables := bool(files) and all(file.endswith(_TABLES) for file in files)):
            splits = datasets.load_dataset(source, token=token)
    except Exception as error:  # datasets passes on whatever its HTTP library raises
        raise UnavailableError(f"{name} is not a file, and datasets cannot load it ({first_line(error)})") from error
    split = splits[next(each for each in (*_SPLITS, *splits) if each in splits)]
    if has_tables:  # datasets would guess where we name what is unclear
        return [text for file in split for text in prompts_from_file(Path(file), column, most)][:most]
    # Nobody can mend a dataset on the hub, so its empty cells are passed over.
    return _texts(_counted(split), name, column, most, skip_empty=not path.is_dir())


def file_rows(path: Path, column: str | None) -> _Rows:
    kind = path.suffix.lower()
    if kind in (".jsonl", ".ndjson"):
        return _by_line(numbered_json_lines(path))
    if kind == ".json":
        if not isinstance(rows := read_json(path), list):
            raise GaudiModelsError(f"{path}: expected a list of texts, or of objects")
        return _counted(rows)
    if kind == ".parquet":
        require_extra("eval", "a Parquet file")
        import pyarrow.parquet

        try:
            return _counted(pyarrow.parquet.read_table(path).to_pylist())
        except (OSError, ValueError) as error:
            raise GaudiModelsError(f"{path} cannot be read as Parquet ({first_line(error)})") from error
    if kind in _TABLES:
        return _by_line(table_rows(path, column))
    return _by_line(dict(enumerate(read_with_plain_newlines(path).split("\n"), 1)))


def _by_line(rows: dict[int, Any]) -> _Rows:
    return ((f"line {number}", row) for number, row in rows.items())


def _counted(rows: Iterable[Any]) -> _Rows:
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))


def _is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _filled(rows: _Rows) -> _Rows:
    return (
        (place, row) for place, row in rows if not all(map(_is_empty, row.values() if isinstance(row, dict) else [row]))
    )


def column_of(rows: Sequence[Any], source: str) -> str | None:
    """Returns the column that holds the prompts, or None if the rows are plain texts."""
    sample = list(itertools.islice((row for row in rows if isinstance(row, dict)), _SAMPLE))
    return prompt_column(sample, source) if sample else None


def text_of(place: str, row: Any, column: str | None, source: str, skip_empty: bool = False) -> str:
    if isinstance(row, dict):
        if column in row and _is_empty(row[column]):
            if skip_empty:
                return ""
            raise GaudiModelsError(f"{source}: {place} is empty in the column {column!r}; fill it in, or remove it")
        if not isinstance(row.get(column), str):
            raise GaudiModelsError(f"{source}: {place} has no text in the column {column!r}; it has {list(row)}")
        return row[column]
    if not isinstance(row, str):
        raise GaudiModelsError(f"{source}: {place} is neither text nor an object")
    if column:
        raise GaudiModelsError(f"{source}: {place} is plain text, so it has no column {column!r}")
    return row


def _texts(rows: _Rows, source: str, column: str | None, most: int | None, skip_empty: bool = False) -> list[str]:
    rows = _filled(rows)
    first = list(itertools.islice(rows, _SAMPLE))
    column = column or column_of([row for _, row in first], source)
    found = (text_of(place, row, column, source, skip_empty) for place, row in itertools.chain(first, rows))
    if not (texts := list(itertools.islice(filter(None, found), most))):
        raise GaudiModelsError(f"{source} holds no prompt")
    return texts
