"""Dataclasses to and from JSON, and the versioned files that hold them."""

import functools
import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from gaudi_models.base.files import holds, read_json, write_atomically
from gaudi_models.errors import GaudiModelsError

Record = TypeVar("Record")
Migration = Callable[[dict[str, Any]], dict[str, Any]]  # from the values of one version to those of the next

_adapter: Callable[[Any], TypeAdapter[Any]] = functools.cache(TypeAdapter)
_LINE_WIDTH = 400


def to_plain(record: Any, kind: Any = None) -> Any:
    return _adapter(kind or type(record)).dump_python(record)


def from_plain(kind: Any, values: Any) -> Any:
    return _adapter(kind).validate_python(values)


def read_record(
    path: Path, kind: type[Record], format_name: str, version: int, migrations: Mapping[int, Migration] | None = None
) -> Record:
    """`migrations` holds one step for each older version, under that version's number."""
    values, steps = read_json(path), migrations or {}
    if not isinstance(values, dict) or values.get("format") != format_name:
        raise GaudiModelsError(f"{path} is not a {format_name} file")
    if type(found := values.get("version")) is not int or found not in (version, *steps):
        raise GaudiModelsError(
            f"{path} has format version {found!r:.20}, and this release reads {version}; upgrade gaudi-models"
        )
    for step in [steps[older] for older in range(found, version)]:
        try:
            values = step(values)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise GaudiModelsError(f"{path} is not a whole {format_name} file of version {found}") from error
    try:
        return from_plain(kind, values)
    except ValidationError as error:
        raise GaudiModelsError(f"{path}: {first_problem(error)}") from error


def format_mark(format_name: str) -> str:
    return rf'"format":\s*"{re.escape(format_name)}"'


def is_record(path: Path, format_name: str) -> bool:
    """Of any version, and even with a merge conflict in it."""
    return holds(path, format_mark(format_name))


def first_problem(error: ValidationError) -> str:
    problem = error.errors()[0]
    place = ".".join(map(str, problem["loc"]))
    return f"{place if place.isprintable() else repr(place):.100}: {problem['msg']}"


def write_record(path: Path, record: Any, format_name: str, version: int) -> None:
    write_atomically(path, _layout({"format": format_name, "version": version, **to_plain(record)}) + "\n")


def _layout(value: Any, indent: str = "") -> str:
    """JSON with one line for each step or question, so that a change reviews as a diff."""
    flat = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    if len(flat) <= _LINE_WIDTH or not any(isinstance(item, dict | list | tuple) for item in items):
        return flat
    inner = indent + " "
    if isinstance(value, dict):
        lines = [f"{inner}{json.dumps(str(key))}: {_layout(item, inner)}" for key, item in value.items()]
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
    return "[\n" + ",\n".join(inner + _layout(item, inner) for item in value) + f"\n{indent}]"
