"""Telling checkpoints apart by their content, however they are sharded and wherever they lie."""

import contextlib
import hashlib
import json
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from gaudi_models.base.files import files_matching, read_json, read_with_plain_newlines, write_atomically
from gaudi_models.base.progress import progress
from gaudi_models.errors import GaudiModelsError
from gaudi_models.inputs.hub import cache_folder
from gaudi_models.inputs.tokenizer_files import TOKENIZER_FILES

_MODEL_FILES = ("quantize_config.json", "hf_quant_config.json", "quant_config.json")
_TEXT_FILES = (*TOKENIZER_FILES, "generation_config.json", "preprocessor_config.json", "processor_config.json")
_INCIDENTAL = ("_name_or_path", "transformers_version")
_END_BYTES = 4096
_PIECE_BYTES = 2**22
_CACHED_BYTES = 2**20  # a smaller file is read as quickly as its cache entry
_SETTLED_SECONDS = 3  # some file systems round a file's times to two seconds

Digests = dict[str, str]


class Fingerprint(NamedTuple):
    """Stored as its parts with dashes between them. Release 0.1 stored the first part alone."""

    ends: str  # the config, and both ends of each tensor
    weights: str = ""  # every byte of each tensor
    text: str = ""  # the tokenizer, the chat template and the generation settings

    @classmethod
    def parse(cls, stored: str) -> "Fingerprint":
        return cls(*stored.split("-", 2))

    def __str__(self) -> str:
        return "-".join(filter(None, self))


def same_checkpoint(one: str, other: str, weights_only: bool = False) -> bool:
    """Whether two fingerprints agree in each part that both have. The config counts with the weights."""
    pairs = list(zip(Fingerprint.parse(one), Fingerprint.parse(other), strict=True))
    (our_ends, their_ends), *rest = pairs[:2] if weights_only else pairs
    return our_ends == their_ends and all(ours == theirs for ours, theirs in rest if ours and theirs)


def is_partial(stored: str) -> bool:
    """Whether a checkpoint can change without moving this fingerprint."""
    return not Fingerprint.parse(stored).weights


def ends_digest(settings: dict[str, Any], weight_files: Iterable[Path]) -> str:
    digest, samples = hashlib.sha256(_canonical(settings)), {}
    for path in weight_files:
        with path.open("rb") as stream:
            for name, label, start, end in _tensors(path):
                size, samples[name] = min(_END_BYTES, end - start), hashlib.sha256(label)
                for offset in (start, end - size):
                    stream.seek(offset)
                    samples[name].update(stream.read(size))
    for name in sorted(samples):
        digest.update(samples[name].digest())
    return digest.hexdigest()[:16]


def weights_digest(folder: Path, weight_files: Iterable[Path]) -> str:
    digests = _file_digests(folder, _MODEL_FILES)
    for path in sorted(weight_files):
        digests |= _cached(path, _tensor_digests)
    return hashlib.sha256(_canonical(digests)).hexdigest()[:16]


def text_digest(folder: Path) -> str:
    return hashlib.sha256(_canonical(_file_digests(folder, _TEXT_FILES))).hexdigest()[:16]


def _canonical(values: Any) -> bytes:
    if isinstance(values, dict):
        values = {key: value for key, value in values.items() if key not in _INCIDENTAL}
    return json.dumps(values, sort_keys=True).encode()


def _file_digests(folder: Path, patterns: Iterable[str]) -> Digests:
    return {path.name: _cached(path, _content_digest)["content"] for path in files_matching(folder, patterns)}


def _content_digest(path: Path) -> Digests:
    """Saving a file again with another layout, encoding or line ending changes nothing."""
    if path.suffix == ".json":
        content = _canonical(read_json(path))
    elif path.suffix in (".jinja", ".txt"):
        content = read_with_plain_newlines(path).encode()
    else:
        content = path.read_bytes()
    return {"content": hashlib.sha256(content).hexdigest()}


class _Tensor(NamedTuple):
    name: str
    label: bytes  # its name, type and shape
    start: int
    end: int


def _tensors(path: Path) -> list[_Tensor]:
    with path.open("rb") as stream:
        header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
        data = stream.tell()
    header.pop("__metadata__", None)
    return [
        _Tensor(name, f"{name} {each['dtype']} {each['shape']}".encode(), *(data + at for at in each["data_offsets"]))
        for name, each in header.items()
    ]


def _tensor_digests(path: Path) -> Digests:
    tensors = _tensors(path)

    def digest_of(tensor: _Tensor) -> str:
        digest = hashlib.sha256(tensor.label)
        with path.open("rb") as stream:
            stream.seek(tensor.start)
            for at in range(tensor.start, tensor.end, _PIECE_BYTES):
                digest.update(stream.read(min(_PIECE_BYTES, tensor.end - at)))
        return digest.hexdigest()

    digests, size = {}, sum(each.end - each.start for each in tensors)
    bar = progress(None, f"Fingerprint of {path.name}", total=size, unit="B", unit_scale=True, delay=2)
    with bar, ThreadPoolExecutor() as threads:  # reading and hashing both release the interpreter's lock
        for tensor, digest in zip(tensors, threads.map(digest_of, tensors), strict=True):
            digests[tensor.name] = digest
            bar.update(tensor.end - tensor.start)
    return digests


def _cached(path: Path, compute: Callable[[Path], Digests]) -> Digests:
    """Any write moves a file's change time, and no tool can set that back."""
    status = path.stat()
    # A file that was just written could be written again within the same tick of its clock.
    if status.st_size < _CACHED_BYTES or time.time() - status.st_ctime < _SETTLED_SECONDS:
        return compute(path)
    identity = [str(path.resolve()), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    entry = cache_folder() / "fingerprints-1" / f"{hashlib.sha256(_canonical(identity)).hexdigest()}.json"
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError, GaudiModelsError):  # a cache that is missing or read-only costs only time
            entry.parent.mkdir(parents=True, exist_ok=True)
            held.enter_context(FileLock(entry.with_suffix(".lock")))  # one rank reads the file for all
            return read_json(entry)
        digests = compute(path)
        with contextlib.suppress(GaudiModelsError):
            write_atomically(entry, json.dumps(digests))
    return digests
