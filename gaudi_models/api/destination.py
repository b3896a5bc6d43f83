"""Putting a saved model into a folder that may also hold the user's own files."""

import hashlib
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gaudi_models.base.files import files_matching, read_json
from gaudi_models.base.records import read_record, write_record
from gaudi_models.errors import GaudiModelsError
from gaudi_models.inputs.adapters import CONFIG_FILE as ADAPTER_CONFIG
from gaudi_models.inputs.tokenizer_files import TOKENIZER_FILES, VOCABULARIES

GENERATION_CONFIG = "generation_config.json"
_FOR_MISTRAL_COMMON = "tokenizer.model.v*"
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_SHARD = re.compile(r"model-\d{5}-of-\d{5}\.safetensors")
_RECEIPT, _FORMAT, _VERSION = ".gaudi-models-saved.json", "gaudi-models/saved", 1


@dataclass(frozen=True)
class _Receipt:
    """It tells a later save which of the small files are still as we wrote them."""

    sha256: dict[str, str]


class Destination:
    def __init__(self, folder: Path, settings: dict[str, Any]) -> None:
        """Refuses a folder where a model with these `settings` would replace, or be mixed with, something else."""
        self.folder, receipt = folder, folder / _RECEIPT
        written = read_record(receipt, _Receipt, _FORMAT, _VERSION).sha256 if receipt.exists() else {}
        self._ours = {
            path.name for path in folder.iterdir() if path.name in written and written[path.name] == _digest(path)
        }
        if (folder / ADAPTER_CONFIG).exists():
            raise GaudiModelsError(f"{folder} holds an adapter, which transformers would add; save to another folder")
        if self._is_the_users("config.json"):
            found = read_json(folder / "config.json")
            keys = "model_type", "hidden_size", "num_hidden_layers", "vocab_size"
            if not isinstance(found, dict) or any(found.get(key) != settings.get(key) for key in keys):
                raise GaudiModelsError(f"{folder / 'config.json'} is not this model's; save to another folder")
        elif not (folder / "config.json").exists() and (old := self._old_weights()):
            raise GaudiModelsError(f"{folder / min(old)} is not part of a saved model; move it, or save elsewhere")

    def files_to_copy(self, source: Path, tokenizer: Path) -> list[Path]:
        """The user's own tokenizer stays whole, since files of two tokenizers must not be mixed."""
        paths = [source / GENERATION_CONFIG, *(() if self._has_the_users_tokenizer() else _tokenizer_files(tokenizer))]
        return [path for path in paths if path.is_file() and not self._is_the_users(path.name)]

    def take(self, staged: Path) -> None:
        """Moves the files in, and removes those of the last save that a loader would prefer or mix in."""
        new = {path.name for path in staged.iterdir()}
        kept = self._ours - {GENERATION_CONFIG} if self._has_the_users_tokenizer() else set()
        outdated = (self._old_weights() | (self._ours - kept)) - new
        small = {name: _digest(staged / name) for name in sorted(new) if not name.endswith(".safetensors")}
        for name in sorted(new):
            # safetensors makes its files private, whatever the umask.
            shutil.copymode(old if (old := self.folder / name).exists() else staged / "config.json", staged / name)
        for name in sorted(new):
            (staged / name).replace(self.folder / name)  # not through a link, which may lead to the hub's shared files
        for name in outdated:
            (self.folder / name).unlink()
        write_record(self.folder / _RECEIPT, _Receipt(small), _FORMAT, _VERSION)

    def _is_the_users(self, name: str) -> bool:
        return (self.folder / name).exists() and name not in self._ours

    def _has_the_users_tokenizer(self) -> bool:
        return any(self._is_the_users(path.name) for path in files_matching(self.folder, VOCABULARIES))

    def _old_weights(self) -> set[str]:
        names = {_WEIGHTS, _INDEX}
        if (self.folder / _INDEX).is_file():
            names |= set(_SHARD.findall((self.folder / _INDEX).read_text(errors="replace")))
        return {name for name in names if (self.folder / name).exists()}


def _tokenizer_files(source: Path) -> list[Path]:
    """With the code of a tokenizer of the checkpoint's own, which its config names."""
    path = source / "tokenizer_config.json"
    classes = read_json(path).get("auto_map") or () if path.is_file() else ()
    classes = classes.get("AutoTokenizer") or () if isinstance(classes, dict) else classes
    modules = (match[1] for each in classes if (match := re.fullmatch(r"(\w+)\.\w+", str(each))))
    return files_matching(source, [*TOKENIZER_FILES, _FOR_MISTRAL_COMMON, *(f"{module}.py" for module in modules)])


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()
