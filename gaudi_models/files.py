"""Reading files as people save them, and writing them without ever leaving half of one."""

import json
import os
import uuid
from pathlib import Path
from typing import Any

from gaudi_models.errors import GaudiModelsError


def read_text(path: Path) -> str:
    """UTF-8, -16 or -32, with or without a byte-order mark."""
    try:
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise GaudiModelsError(f"{path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        raise GaudiModelsError(f"{path}, line {line}: a byte is not Unicode; save the file as UTF-8") from error


def read_json(path: Path) -> Any:
    return _parse(read_text(path), path, first_line=1)


def read_json_lines(path: Path) -> list[Any]:
    return list(numbered_json_lines(path).values())


def numbered_json_lines(path: Path) -> dict[int, Any]:
    # Not splitlines(): that also splits at separators which JSON allows inside a string.
    lines = read_text(path).replace("\r\n", "\n").replace("\r", "\n").split("\n")
    return {number: _parse(line, path, number) for number, line in enumerate(lines, 1) if line.strip()}


def _parse(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        conflict = text[error.pos :].startswith("<<<<<<<")
        cause = "an unresolved merge conflict" if conflict else f"not valid JSON ({error.msg})"
        raise GaudiModelsError(f"{path}, line {first_line + error.lineno - 1}: {cause}") from error
    except (RecursionError, ValueError) as error:
        cause = "nested too deeply" if isinstance(error, RecursionError) else "a number has too many digits"
        raise GaudiModelsError(f"{path}, line {first_line}: {cause}") from error


def prepare_folder(folder: Path) -> None:
    """Before long work, so that its result is not lost to a mistyped path."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise GaudiModelsError(f"cannot make the folder {folder}: {error.strerror}") from error
    if not os.access(folder, os.W_OK):
        raise GaudiModelsError(f"cannot write in {folder}")


def prepare_file(path: Path, flag: str) -> Path:
    if path.is_dir():
        raise GaudiModelsError(f"{flag} needs a file's name, and {str(path)!r} is a folder")
    prepare_folder(path.parent)
    return path


def printable(text: str) -> str:
    """With control characters spelt out, so that neither a terminal nor an XML reader acts on them."""
    return "".join(each if each.isprintable() or each == "\n" else ascii(each)[1:-1] for each in text)


def write_atomically(path: Path, content: str | bytes) -> None:
    """Afterwards `path` holds the old content or the new, whatever happens on the way."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as stream:
                stream.write(content.encode() if isinstance(content, str) else content)
                stream.flush()
                os.fsync(stream.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise GaudiModelsError(f"cannot write {path}: {error.strerror}") from error
