"""The places that our decoder has for stored tensors."""

import re
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from gaudi_models.inputs.placement import RECOMPUTED, no_place

if TYPE_CHECKING:
    from torch import Tensor

    from gaudi_models.runtime.models.checkpoint import DecoderCheckpoint

_STACKED = re.compile(r"(.*\.experts)\.(gate_up_proj|gate_proj|up_proj|down_proj)")
_OF_ONE_EXPERT = re.compile(r"(.*\.experts)\.\d+\..*")
_PACKED = ("qweight", "qzeros", "scales", "g_idx")


def require_places(checkpoint: "DecoderCheckpoint", parameters: Iterable[tuple[str, "Tensor"]]) -> None:
    """`parameters` are our decoder's, by their usual names, and need not be loaded."""
    places = set(_places(checkpoint, parameters))
    # transformers also reads a base model's weights, whose names lack the prefix.
    places |= {name.removeprefix("model.") for name in places - checkpoint.tensor_files.keys()}
    if strays := sorted(name for name in checkpoint.tensor_files.keys() - places if not RECOMPUTED.search(name)):
        raise no_place(checkpoint, [checkpoint.config.own_name(name) for name in strays])


def _places(checkpoint: "DecoderCheckpoint", parameters: Iterable[tuple[str, "Tensor"]]) -> Iterator[str]:
    stored, is_gptq = checkpoint.tensor_files, bool(checkpoint.gptq)
    for name in {"lm_head.weight", *_in_the_stored_layout(checkpoint, parameters)}:
        linear = name.removesuffix(".weight")
        if not (is_gptq and f"{linear}.qweight" in stored):
            yield name
            continue
        yield from (f"{linear}.{part}" for part in _PACKED)
        if f"{linear}.bias" in stored and not checkpoint.read(f"{linear}.bias").any():  # old packers add one of zeros
            yield f"{linear}.bias"


def _in_the_stored_layout(checkpoint: "DecoderCheckpoint", parameters: Iterable[tuple[str, "Tensor"]]) -> Iterator[str]:
    """A model and a checkpoint may each have a layer's experts stacked, or as a module for each."""
    for name, parameter in parameters:
        stacked = _STACKED.fullmatch(name)
        if (
            expert := stacked or _OF_ONE_EXPERT.fullmatch(name)
        ) and f"{expert[1]}.gate_up_proj" in checkpoint.tensor_files:
            yield from (f"{expert[1]}.gate_up_proj", f"{expert[1]}.down_proj")
        elif stacked:
            projections = ("gate_proj", "up_proj") if stacked[2] == "gate_up_proj" else (stacked[2],)
            yield from (
                f"{stacked[1]}.{index}.{each}.weight" for index in range(len(parameter)) for each in projections
            )
        else:
            yield name
