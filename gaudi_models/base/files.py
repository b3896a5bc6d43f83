"""Reading files as people save them, and writing them without ever leaving half of one."""

import contextlib
import fcntl
import itertools
import json
import os
import re
import stat
import threading
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from gaudi_models.base import limits
from gaudi_models.errors import CheckpointError, GaudiModelsError

REPORTS_VARIABLE = "GAUDI_MODELS_REPORTS"
LFS_POINTER = b"version https://git-lfs"
_PIECE = 2**20
_held: set[tuple[int, Path]] = set()  # the locks of this process, by thread


def read_text(path: Path) -> str:
    """UTF-8, -16 or -32, with or without a byte-order mark."""
    try:
        with path.open("rb") as stream:  # a pipe has no size to ask for
            data = b"" if (large := os.fstat(stream.fileno()).st_size > limits.FILE_BYTES) else _start_of(stream)
        if large or len(data) > limits.FILE_BYTES:
            raise GaudiModelsError(f"{path} is larger than the limit of {limits.FILE_BYTES >> 20} MiB")
        if data.startswith(LFS_POINTER):
            raise GaudiModelsError(f"{path} is a Git LFS pointer; run `git lfs pull`")
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise GaudiModelsError(f"{path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        raise GaudiModelsError(f"{path}, line {line}: a byte is not Unicode; save the file as UTF-8") from error


def read_with_plain_newlines(path: Path) -> str:
    """To split at "\\n": splitlines() also splits at separators that a text or a JSON string may hold."""
    return read_text(path).replace("\r\n", "\n").replace("\r", "\n")


def _start_of(stream: BinaryIO) -> bytes:
    """No further than just past the limit."""
    pieces = iter(lambda: stream.read(_PIECE), b"")
    return b"".join(itertools.islice(pieces, limits.FILE_BYTES // _PIECE + 1))


def require_plain_utf8(paths: Iterable[Path]) -> None:
    """transformers and PEFT read a model's settings in no other encoding, so no engine could serve the model."""
    for path in paths:
        with contextlib.suppress(OSError), path.open("rb") as stream:  # Whoever needs the file says what is wrong.
            if (encoding := json.detect_encoding(stream.read(4))) != "utf-8":
                found = "starts with a byte-order mark" if encoding == "utf-8-sig" else f"is in {encoding.upper()}"
                raise CheckpointError(f"{path} {found}, which transformers cannot open; save it as plain UTF-8")


def read_json(path: Path) -> Any:
    return _parse(read_text(path), path, first_line=1)


def read_json_lines(path: Path) -> list[Any]:
    return list(numbered_json_lines(path).values())


def numbered_json_lines(path: Path) -> dict[int, Any]:
    lines = read_with_plain_newlines(path).split("\n")
    return {number: _parse(line, path, number) for number, line in enumerate(lines, 1) if line.strip()}


def _parse(text: str, path: Path, first_line: int) -> Any:
    too_deep = f"nested too deeply; the limit is {limits.NESTING} levels"
    try:
        if _is_too_deep(value := json.loads(text)):
            raise GaudiModelsError(f"{path}, line {first_line}: {too_deep}")
        return value
    except json.JSONDecodeError as error:
        conflict = text[error.pos :].startswith("<<<<<<<")
        cause = "an unresolved merge conflict" if conflict else f"not valid JSON ({error.msg})"
        raise GaudiModelsError(f"{path}, line {first_line + error.lineno - 1}: {cause}") from error
    except (RecursionError, ValueError) as error:
        cause = too_deep if isinstance(error, RecursionError) else "a number has too many digits"
        raise GaudiModelsError(f"{path}, line {first_line}: {cause}") from error


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(limits.NESTING + 1):
        if not (level := [each for each in level if isinstance(each, dict | list)]):
            return False
        level = [item for each in level for item in (each.values() if isinstance(each, dict) else each)]
    return True


def reports_folder() -> Path:
    """Returns where a command keeps what it has to show, unless it is told another place."""
    return Path(os.environ.get(REPORTS_VARIABLE) or "reports")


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


def refuse_to_overwrite(outputs: Iterable[str | Path | None], inputs: Iterable[str | Path | None]) -> None:
    """Raises if an output is an input under any name, or a file that an input folder already holds."""
    sources = [Path(each) for each in inputs if each]
    for output in (Path(each) for each in outputs if each and os.path.exists(each)):
        for source in filter(os.path.exists, sources):
            if source.samefile(output):
                raise GaudiModelsError(f"cannot write {output}: it is the input {source}; name another output")
            if output.is_file() and _contains(source, output):
                raise GaudiModelsError(f"cannot write {output}: it is part of the input {source}; name another output")


def _contains(folder: Path, file: Path) -> bool:
    inside = (Path(root, name) for root, _, names in os.walk(folder) for name in names)
    return any(os.path.exists(each) and each.samefile(file) for each in inside)


def holds(path: Path, pattern: str) -> bool:
    """False for what is no text file."""
    try:
        return path.is_file() and re.search(pattern, read_text(path)) is not None
    except GaudiModelsError:
        return False


def write_atomically(path: Path, content: str | bytes) -> None:
    """Afterwards `path` holds the old content or the new, whatever happens on the way."""
    with replacing(path) as partial:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to fill, which then takes the place of `path` with its permissions. A symbolic link stays a link."""
    try:
        if path.exists() and not path.is_file():  # a pipe or a device is written to, and never replaced
            yield path
            return
        target = Path(os.path.realpath(path))
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_name(f".partial-{uuid.uuid4().hex}")
        old = target.stat() if target.exists() else None
        try:
            partial.touch(0o600 if old else 0o666)  # a private file is never readable on the way
            mode = stat.S_IMODE((old or partial.stat()).st_mode)
            yield partial
            with partial.open("r+b") as stream:
                os.fsync(stream.fileno())
            if old:
                with contextlib.suppress(OSError):  # only a member can set the group, and only root the owner
                    os.chown(partial, -1, old.st_gid)
                    os.chown(partial, old.st_uid, -1)
            with contextlib.suppress(PermissionError):  # some mounts have no permissions to set
                partial.chmod(mode)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise GaudiModelsError(f"cannot write {path}: {error.strerror}") from error


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Around reading, changing and writing `path`, so that two changes take turns. It may be nested."""
    target = Path(os.path.realpath(path))
    if (key := (threading.get_ident(), target)) in _held:
        yield
        return
    lock = target.with_name(f".{target.name}.lock")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        stream = _wait_for(lock)
    except OSError as error:
        raise GaudiModelsError(f"cannot write {path}: {error.strerror}") from error
    with stream:
        _held.add(key)
        try:
            yield
        finally:
            _held.remove(key)
            with contextlib.suppress(OSError):
                lock.unlink()  # filelock would leave it in a folder that people commit


def _wait_for(lock: Path) -> BinaryIO:
    while True:
        stream = lock.open("ab")
        fcntl.flock(stream, fcntl.LOCK_EX)
        with contextlib.suppress(FileNotFoundError):  # whoever held it has removed it
            if os.path.samestat(os.fstat(stream.fileno()), lock.stat()):
                return stream
        stream.close()


def files_matching(folder: Path, patterns: Iterable[str]) -> list[Path]:
    return sorted({path for pattern in patterns for path in folder.glob(pattern) if path.is_file()})
