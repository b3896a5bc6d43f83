"""Any model's folder: its config and its tensors."""

import copy
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from safetensors import SafetensorError, safe_open

from gaudi_models.base.files import LFS_POINTER, files_matching, read_json, require_plain_utf8
from gaudi_models.errors import CheckpointError, first_line
from gaudi_models.inputs.architecture import Architecture, blocks_of, largest_setting
from gaudi_models.inputs.fingerprint import (
    Fingerprint,
    ends_digest,
    is_partial,
    same_checkpoint,
    text_digest,
    weights_digest,
)
from gaudi_models.inputs.gptq_format import GptqFormat, read_gptq_format
from gaudi_models.inputs.hub import download, local_folder
from gaudi_models.inputs.placement import require_agreement
from gaudi_models.inputs.quantization import quantization_of
from gaudi_models.inputs.settings import Settings
from gaudi_models.inputs.tokenizer_files import VOCABULARIES

if TYPE_CHECKING:
    from torch import Tensor

_INDEX = "model.safetensors.index.json"
_READ_BY_TRANSFORMERS = (
    *("config.json", "*_config.json", _INDEX, "chat_template.*", "merges.txt"),
    *("tokenizer.json", "special_tokens_map.json", "added_tokens.json", "vocab.json"),
)
_TABLES = ("lm_head.weight", "model.embed_tokens.weight")
_SMALL_FILES = ["*.json", "*.txt", "*.jinja", *VOCABULARIES]

_Folder = TypeVar("_Folder", bound="Checkpoint")


class Checkpoint:
    def __init__(self, folder: Path, trusts_code: bool = False) -> None:
        """The folder's own Python code runs only with `trusts_code`."""
        self.folder, self.trusts_code = folder, trusts_code
        if not (folder / "config.json").is_file():
            raise CheckpointError(f"{folder} has no config.json")
        self._settings: dict[str, Any] = read_json(folder / "config.json")
        if not isinstance(self._settings, dict):
            raise CheckpointError(f"{folder / 'config.json'}: expected a JSON object")

    @property
    def settings(self) -> dict[str, Any]:
        """config.json, as a copy: transformers edits the rope settings in place, which would move the fingerprint."""
        return copy.deepcopy(self._settings)

    @property
    def family(self) -> str:
        return str(self._settings.get("model_type"))

    @cached_property
    def architecture(self) -> Architecture:
        """transformers' view of the model. The facts below avoid its slow import where config.json is plain."""
        return Architecture(self)

    @cached_property
    def vocab_size(self) -> int:
        """How many logits a step has."""
        if self._has_weights() and (table := next(filter(self._stored_files.__contains__, _TABLES), None)):
            rows = self._slice(table).get_shape()[0]
            if rows == self._settings.get("vocab_size"):
                return rows
        return self.architecture.vocab_size

    @property
    def num_layers(self) -> int:
        return self._count("num_hidden_layers", "num_layers") or len(blocks_of(self.architecture.skeleton))

    @property
    def num_heads(self) -> int:
        """A model without attention counts as having one."""
        return self._count("num_attention_heads", "num_heads") or 1

    @property
    def num_kv_heads(self) -> int:
        return self._count("num_key_value_heads", "num_kv_heads") or self.num_heads

    @property
    def hidden_size(self) -> int:
        return self._count("hidden_size") or self.architecture.skeleton.get_input_embeddings().weight.shape[1]

    @property
    def head_dim(self) -> int:
        """The width of one head's queries."""
        return self._count("qk_head_dim", "head_dim") or self.hidden_size // self.num_heads

    @property
    def max_positions(self) -> int | None:
        """How many tokens the model can read, if a table of positions sets a limit."""
        is_rotary = any(self._settings.get(key) for key in ("rope_theta", "rope_parameters"))
        return None if is_rotary else self.architecture.max_positions

    def _count(self, *keys: str) -> int:
        """Returns the first of these settings that the text model has, or 0. Of one for each layer, the largest."""
        if "text_config" not in self._settings and isinstance(stated := self._settings.get(keys[0]), int):
            return stated
        return next(filter(None, (largest_setting(self.architecture.text_config, key) for key in keys)), 0)

    @cached_property
    def generation_settings(self) -> Settings:
        path = self.folder / "generation_config.json"
        return Settings(read_json(path) if path.is_file() else {}, str(path))

    @cached_property
    def eos_token_ids(self) -> tuple[int, ...]:
        for settings in (self.generation_settings, Settings(self.settings, str(self.folder / "config.json"))):
            if settings.has("eos_token_id"):
                return settings.token_ids("eos_token_id")
        return ()

    @cached_property
    def quantization(self) -> str:
        """The format's short name. It is empty for plain weights."""
        return quantization_of(self)

    @cached_property
    def gptq(self) -> GptqFormat | None:
        return read_gptq_format(self)

    @property
    def plain_folder(self) -> Path:
        """The folder, once its settings are known to be in the one encoding that transformers opens."""
        require_plain_utf8(files_matching(self.folder, _READ_BY_TRANSFORMERS))
        return self.folder

    @classmethod
    def find(
        cls: type[_Folder],
        name_or_path: str,
        revision: str | None = None,
        token: str | None = None,
        weights: bool = True,
        code: bool = False,
    ) -> _Folder:
        """A folder as it is, or a hub name through the hub's cache."""
        if path := local_folder(name_or_path):
            return cls(path, code)
        patterns = _SMALL_FILES + (["*.py"] if code else [])
        checkpoint = cls(
            download(name_or_path, revision, token, patterns, quiet=True), code
        )  # refuse before the gigabytes
        if weights:
            download(name_or_path, revision, token, ["*.safetensors"], quiet=checkpoint._has_weights())
        return checkpoint

    @cached_property
    def tensor_files(self) -> dict[str, Path]:
        """Each tensor's name, and the file that really holds it."""
        return self._stored_files

    @cached_property
    def _stored_files(self) -> dict[str, Path]:
        files: dict[str, Path] = {}
        for path in self._weight_files():
            names = open_tensors(path).keys()
            if (twice := files.keys() & names) and not (self.folder / _INDEX).is_file():
                other = files[min(twice)].name
                raise CheckpointError(
                    f"{self.folder}: {other} and {path.name} both hold {min(twice)}; keep one of them"
                )
            files |= dict.fromkeys(names, path)
        return files

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._slice(name).get_shape())

    def read(self, name: str, index: tuple[slice, ...] = ()) -> "Tensor":
        """Only the indexed part is copied into memory."""
        return self.view(name, index).clone()

    def view(self, name: str, index: tuple[slice, ...] = ()) -> "Tensor":
        """The file stays mapped while the result lives."""
        return self._slice(name)[index or ...]

    def fingerprint(self) -> str:
        """Covers the config, every tensor, the tokenizer, the chat template and the generation settings."""
        files = set(self._stored_files.values())
        parts = ends_digest(self.settings, files), weights_digest(self.folder, files), text_digest(self.folder)
        return str(Fingerprint(*parts))

    def matches(self, stored: str, weights_only: bool = False) -> bool:
        """Whether `stored` is this checkpoint's fingerprint. `weights_only` suits what no text file can change."""
        # The ends cost next to nothing, and tell most checkpoints apart.
        if not same_checkpoint(stored, ends_digest(self.settings, set(self._stored_files.values()))):
            return False
        if same := is_partial(stored) or same_checkpoint(stored, self.fingerprint(), weights_only):
            self.require_places()  # No stored result vouches for weights that are at odds with their config.
        return same

    def require_places(self) -> None:
        """Raises if the weights are not those that config.json describes."""
        require_agreement(self, ends_digest(self.settings, set(self._stored_files.values())))

    def _slice(self, name: str) -> Any:
        if name not in self._stored_files:
            raise CheckpointError(f"{self.folder}: the weight {name} is missing")
        # Opened anew each time: a mapping kept open would keep every page read so far in this process.
        return open_tensors(self._stored_files[name]).get_slice(name)

    def _has_weights(self) -> bool:
        try:
            return all(path.is_file() for path in self._weight_files())
        except CheckpointError:
            return False

    def _weight_files(self) -> list[Path]:
        if (self.folder / "model.safetensors").is_file():
            return [self.folder / "model.safetensors"]
        if (self.folder / _INDEX).is_file():
            index = read_json(self.folder / _INDEX)
            if not isinstance(index, dict) or not isinstance(index.get("weight_map"), dict):
                raise CheckpointError(f"{self.folder / _INDEX} has no weight_map")
            return [self.folder / name for name in sorted(set(index["weight_map"].values()))]
        if files := sorted(self.folder.glob("*.safetensors")):
            return files
        pickled = any(self.folder.glob("*.bin"))
        hint = "; .bin files are pickles, which are never loaded, so convert them" if pickled else ""
        raise CheckpointError(f"{self.folder} has no .safetensors weights{hint}")


def open_tensors(path: Path) -> Any:
    if not path.is_file():
        raise CheckpointError(f"{path} is missing, though {_INDEX} names it")
    try:
        return safe_open(path, framework="pt")
    except (SafetensorError, OSError) as error:
        with path.open("rb") as stream:
            if stream.read(32).startswith(LFS_POINTER):
                raise CheckpointError(f"{path} is a Git LFS pointer, not weights; run `git lfs pull`") from error
        raise CheckpointError(f"{path} is truncated or not safetensors ({first_line(error)})") from error
