"""The places that our decoder has for stored tensors."""

import re
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from gaudi_models.inputs.placement import RECOMPUTED, no_place
from gaudi_models.inputs.quantization import FORMATS, RUN_TIME_SCALE

if TYPE_CHECKING:
    from torch import Tensor

    from gaudi_models.runtime.models.checkpoint import DecoderCheckpoint

_STACKED = re.compile(r"(.*\.experts)\.(\w+_proj)(_bias)?")
# The tensor that holds a quantised weight's codes, and those that may come with it.
_SCALES = ("weight_scale", "weight_scale_inv", "weight_zero_point", "weight_g_idx", "weight_shape")
_PARTS = {"qweight": ("qzeros", "scales", "g_idx"), "blocks": ("scales",), "weight_packed": _SCALES, "weight": _SCALES}


def of_each_expert(name: str, count: int) -> list[str]:
    """Returns the names of the tensors that one of our stacks is made of. Any other name has none."""
    if not (match := _STACKED.fullmatch(name)):
        return []
    return [f"{match[1]}.{expert}.{match[2]}.{'bias' if match[3] else 'weight'}" for expert in range(count)]


def codes_of(checkpoint: "DecoderCheckpoint", linear: str) -> str:
    """Returns the last word of the tensor that holds this linear's codes. It is empty for a plain weight."""
    part = next((part for part in _PARTS if f"{linear}.{part}" in checkpoint.tensor_files), "")
    if not part or checkpoint.quantization not in FORMATS:
        return ""
    return "" if part == "weight" and checkpoint.view(f"{linear}.weight").element_size() > 1 else part


def require_places(checkpoint: "DecoderCheckpoint", parameters: Iterable[tuple[str, "Tensor"]]) -> None:
    """`parameters` are our decoder's, by their usual names, and need not be loaded."""
    names = {each for name, weight in parameters for each in of_each_expert(name, len(weight)) or [name]}
    places = set(_places(checkpoint, {"lm_head.weight", *names}))
    # transformers also reads a base model's weights, whose names lack the prefix.
    places |= {name.removeprefix("model.") for name in places - checkpoint.tensor_files.keys()}

    def is_idle(name: str) -> bool:
        return bool(RECOMPUTED.search(name) or (checkpoint.quantization and RUN_TIME_SCALE.search(name)))

    if strays := [name for name in checkpoint.tensor_files.keys() - places if not is_idle(name)]:
        raise no_place(checkpoint, sorted({checkpoint.place(name).stored for name in strays}))


def _places(checkpoint: "DecoderCheckpoint", names: Iterable[str]) -> Iterator[str]:
    for name in names:
        linear = name.removesuffix(".weight")
        if not (codes := codes_of(checkpoint, linear)):
            yield name
            continue
        yield from (f"{linear}.{part}" for part in (codes, *_PARTS[codes]))
        # Old packers add a bias of zeros.
        if (bias := f"{linear}.bias") in checkpoint.tensor_files and not checkpoint.view(bias).any():
            yield bias
