"""Finding and reading an adapter's folder."""

import hashlib
import re
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from gaudi_models.base.files import read_json
from gaudi_models.errors import CheckpointError
from gaudi_models.inputs.checkpoint import open_tensors
from gaudi_models.inputs.hub import download, local_folder
from gaudi_models.inputs.settings import Settings

if TYPE_CHECKING:
    from torch import Tensor

LORA, PREFIX = "LORA", "PREFIX_TUNING"
CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
_PREFIX_WEIGHT = "prompt_embeddings"
_TOKENIZER_FILES = ("tokenizer*", "*token*.json", "vocab.json", "merges.txt", "chat_template.*")
# Beside a resized table in modules_to_save, PEFT saves these two copies, which take no part in the result.
IDLE_COPY = re.compile(r"\.(original_module|modules_to_save)\.")
_TABLE = re.compile(r"\.(embed_tokens|lm_head)(\.base_layer)?\.weight$")


class Adapter:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        if not (folder / CONFIG_FILE).is_file():
            raise CheckpointError(f"{folder} has no {CONFIG_FILE}, so it is no PEFT adapter")
        self.settings = Settings(read_json(folder / CONFIG_FILE), str(folder / CONFIG_FILE))
        self.kind = self.settings.choice("peft_type", (LORA, PREFIX))
        if not (folder / WEIGHTS_FILE).is_file():
            hint = "; .bin files are pickles, which are never loaded" if any(folder.glob("*.bin")) else ""
            raise CheckpointError(f"{folder} has no {WEIGHTS_FILE}{hint}")

    @classmethod
    def find(cls, name_or_path: str, token: str | None = None) -> "Adapter":
        files = [CONFIG_FILE, WEIGHTS_FILE, *_TOKENIZER_FILES]
        folder = local_folder(name_or_path) or download(name_or_path, None, token, files, False)
        return cls(folder.absolute())

    @property
    def virtual_tokens(self) -> int:
        return self.settings.integer("num_virtual_tokens") if self.kind == PREFIX else 0

    def vocab_size(self, of_the_base: int) -> int:
        """A model that was resized before training leaves its embedding or its head in the adapter."""
        tensors = open_tensors(self.folder / WEIGHTS_FILE)
        rows = {name: tensors.get_slice(name).get_shape()[0] for name in filter(_TABLE.search, self.names)}
        if len(sizes := set(rows.values())) > 1:
            raise CheckpointError(f"{self.folder}: the embedding and the head disagree about the vocabulary: {rows}")
        return max(sizes, default=of_the_base)

    def fingerprint(self) -> str:
        files = (self.folder / name for name in (CONFIG_FILE, WEIGHTS_FILE))
        return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:8]

    @cached_property
    def names(self) -> list[str]:
        return list(open_tensors(self.folder / WEIGHTS_FILE).keys())

    def prefix(self) -> "Tensor":
        """A prefix-tuning adapter's keys and values, which are all that it may hold."""
        if strays := sorted(set(self.names) - {_PREFIX_WEIGHT}):
            raise CheckpointError(f"{self.folder}: prefix tuning has no place for {strays[0]}")
        return self.read(_PREFIX_WEIGHT)

    def read(self, name: str) -> "Tensor":
        if name not in self.names:
            raise CheckpointError(f"{self.folder}: the weight {name} is missing")
        return open_tensors(self.folder / WEIGHTS_FILE).get_tensor(name).float()


def virtual_tokens(folder: str) -> int:
    """Of a run's adapter, if it has one."""
    return Adapter(Path(folder)).virtual_tokens if folder else 0
