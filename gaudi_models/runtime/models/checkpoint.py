"""A decoder's checkpoint. Its tensors go by the usual names, whatever the family's own are."""

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gaudi_models.errors import CheckpointError
from gaudi_models.inputs.checkpoint import Checkpoint
from gaudi_models.runtime.models import read_config
from gaudi_models.runtime.models.config import ModelConfig
from gaudi_models.runtime.models.placement import require_places

if TYPE_CHECKING:
    from torch import Tensor

_QKV = ("q_proj", "k_proj", "v_proj")


class DecoderCheckpoint(Checkpoint):
    def __init__(self, folder: Path, trusts_code: bool = False) -> None:
        super().__init__(folder, trusts_code)
        self.config: ModelConfig = read_config(self.settings, str(folder / "config.json"))

    @property
    def vocab_size(self) -> int:
        return self.config.vocab_size

    @property
    def num_layers(self) -> int:
        return self.config.num_layers

    @property
    def num_heads(self) -> int:
        return self.config.num_heads

    def override(self, changes: dict[str, Any]) -> None:
        """As if config.json said so."""
        self.config = read_config(self.settings | changes, f"{self.folder / 'config.json'} with the keywords given")
        self._settings |= changes
        vars(self).pop("architecture", None)

    def require_places(self) -> None:
        """Raises if the weights hold more than config.json describes."""
        from gaudi_models.runtime.models.decoder import Decoder

        unloaded = Decoder(self.config).named_parameters(prefix="model")
        require_places(self, ((name.replace("model.lm_head", "lm_head"), weight) for name, weight in unloaded))

    @cached_property
    def tensor_files(self) -> dict[str, Path]:
        return {name: self._stored_files[stored] for name, (stored, _) in self._places.items()}

    def shape(self, name: str) -> tuple[int, ...]:
        stored, rows = self._place(name)
        shape = super().shape(stored)
        return (len(range(shape[0])[rows]), *shape[1:]) if rows else shape

    def view(self, name: str, index: tuple[slice, ...] = (slice(None),)) -> "Tensor":
        stored, rows = self._place(name)
        return super().view(stored, (rows,))[index] if rows else super().view(stored, index)

    def _place(self, name: str) -> tuple[str, slice | None]:
        return self._places.get(name) or (self.config.own_name(name), None)

    @cached_property
    def _places(self) -> dict[str, tuple[str, slice | None]]:
        """Each tensor's stored name, and its rows there if optimum-habana saved q, k and v as one."""
        config = self.config
        queries, keys = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
        parts = slice(queries), slice(queries, queries + keys), slice(queries + keys, None)
        places: dict[str, tuple[str, slice | None]] = {}
        held: dict[str, slice | None]
        for stored in self._stored_files:
            name = config.usual_name(stored)
            if name.endswith((".qkv_proj.weight", ".qkv_proj.bias")):
                held = {name.replace("qkv_proj", each): rows for each, rows in zip(_QKV, parts, strict=True)}
            else:
                held = {name: None}
            for usual, rows in held.items():
                if usual in places:
                    raise CheckpointError(f"{self.folder}: {places[usual][0]} and {stored} are one weight; keep one")
                places[usual] = stored, rows
        return places
