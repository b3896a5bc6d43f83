"""A decoder's checkpoint. Its tensors go by the usual names, whatever the family's own are."""

import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from gaudi_models.errors import CheckpointError
from gaudi_models.inputs.checkpoint import Checkpoint
from gaudi_models.runtime.models import read_config
from gaudi_models.runtime.models.config import ModelConfig
from gaudi_models.runtime.models.placement import require_places

if TYPE_CHECKING:
    from torch import Tensor

_QKV = re.compile(r"(.*)\.qkv_proj\.(\w+)")
_STACKED = re.compile(r"(.*\.experts)\.(gate_up|down)_proj(?:_(\w+))?")
_ALL = slice(None)


class Place(NamedTuple):
    """Where one of a linear's tensors is stored."""

    stored: str
    outputs: slice = _ALL  # those of the stored linear that are this one's
    expert: int | None = None  # in a stack of experts


class DecoderCheckpoint(Checkpoint):
    """Each expert's tensors have names of their own here, and so have q, k and v unless the family fuses them."""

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
        """As if config.json said so. Where it has a text side, the settings are that side's."""
        if self.config.text_prefix:
            changes = {"text_config": (self.settings.get("text_config") or {}) | changes} | changes
        self.config = read_config(self.settings | changes, f"{self.folder / 'config.json'} with the keywords given")
        self._settings |= changes
        vars(self).pop("architecture", None)

    def require_places(self) -> None:
        """Raises if the weights hold more than config.json describes."""
        from gaudi_models.runtime.models.decoder import Decoder

        unloaded = Decoder(self.config).state_dict(prefix="model.").items()
        require_places(self, ((name.replace("model.lm_head", "lm_head"), weight) for name, weight in unloaded))

    @cached_property
    def tensor_files(self) -> dict[str, Path]:
        return {name: self._stored_files[place.stored] for name, place in self._places.items()}

    @property
    def unused_names(self) -> list[str]:
        """The stored tensors that text generation does without, such as a vision tower's."""
        return [name for name in self._stored_files if self.config.is_unused(name)]

    def place(self, name: str) -> Place:
        return self._places.get(name) or Place(name if name in self._stored_files else self.config.own_name(name))

    def shape(self, name: str) -> tuple[int, ...]:
        place = self.place(name)
        return super().shape(place.stored) if place == Place(place.stored) else tuple(self.view(name).shape)

    def view(self, name: str, index: tuple[slice, ...] = ()) -> "Tensor":
        """Codes and scales come with all of the stored linear's outputs, since only their format can part them."""
        place = self.place(name)
        tensor = super().view(place.stored)
        if place.expert is not None and tensor.dim():
            is_transposed = self.config.moe and self.config.moe.clamp and tensor.dim() == 3
            tensor = tensor[place.expert].T if is_transposed and name.endswith(".weight") else tensor[place.expert]
        is_plain = name.endswith((".weight", ".bias")) and tensor.element_size() > 1 and tensor.dim()
        return (tensor[place.outputs] if is_plain else tensor)[index]

    @cached_property
    def _places(self) -> dict[str, Place]:
        places: dict[str, Place] = {}
        for stored in self._stored_files:
            for name, place in () if self.config.is_unused(stored) else self._held_in(stored):
                if name in places:
                    raise CheckpointError(f"{self.folder}: {places[name].stored} and {stored} are one weight; keep one")
                places[name] = place
        return places

    def _held_in(self, stored: str) -> Iterator[tuple[str, Place]]:
        config, moe = self.config, self.config.moe
        name = config.usual_name(stored)
        if (match := _QKV.fullmatch(name)) and not config.fused_weights:  # as optimum-habana saves them
            queries, keys = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
            parts = {"q": slice(queries), "k": slice(queries, queries + keys), "v": slice(queries + keys, None)}
            yield from ((f"{match[1]}.{each}_proj.{match[2]}", Place(stored, rows)) for each, rows in parts.items())
        elif (match := _STACKED.fullmatch(name)) and moe:
            parts = {"gate": slice(moe.expert_size), "up": slice(moe.expert_size, None)}
            parts = {"gate": slice(0, None, 2), "up": slice(1, None, 2)} if moe.clamp else parts
            part = {None: "weight", "scale": "weight_scale", "scale_inv": "weight_scale_inv"}.get(match[3], match[3])
            for expert in range((*super().shape(stored), moe.num_experts)[0]):
                for each, rows in (parts if match[2] == "gate_up" else {"down": _ALL}).items():
                    yield f"{match[1]}.{expert}.{each}_proj.{part}", Place(stored, rows, expert)
        else:
            yield name, Place(stored)
