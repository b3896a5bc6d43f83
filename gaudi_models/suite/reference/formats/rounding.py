"""How an engine rounds activations and the cache, by the checkpoint's own scheme and scales."""

import re
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from gaudi_models.inputs.checkpoint import Checkpoint
from gaudi_models.inputs.quantization import declarations, schemes, stored_dtypes
from gaudi_models.inputs.settings import Settings
from gaudi_models.suite.reference.formats.encoded import whole
from gaudi_models.suite.reference.formats.linears import layer_of

_CODES = re.compile(r"(.*)\.(weight_packed|qweight)|(.*)_blocks")


@dataclass(frozen=True)
class Rounding:
    """Rounding to E4M3 or to int8. With no stored scale, each row or each group of it gets its own."""

    integer: bool = False
    group: int = 0
    scale: float | None = None
    zero: float = 0.0
    clips: bool = True  # If not, the scale grows wherever a value would be out of range.

    def __call__(self, x: Tensor) -> Tensor:
        width, largest = x.shape[-1], 127.5 if self.integer else 448
        group = self.group or width
        values = F.pad(x.float(), (0, -width % group)).unflatten(-1, (-(-width // group), group))
        fitting = values.abs().amax(-1, keepdim=True).clamp(min=1e-12) / largest
        scale = self.scale if self.scale and self.clips else fitting.clamp(min=self.scale or 0.0)
        if self.integer:
            codes = (values / scale + self.zero).round().clamp(-128, 127) - self.zero
        else:
            codes = (values / scale).clamp(-largest, largest).to(torch.float8_e4m3fn).float()
        return (codes * scale).flatten(-2)[..., :width].to(x.dtype)


class StoredRounding:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, self._method = checkpoint, checkpoint.quantization
        self._declared = declarations(checkpoint)
        self._values = {key: value for each in self._declared[::-1] for key, value in each.values.items()}

    def inputs(self) -> dict[str, Rounding]:
        """Returns the rounding of each quantised linear's input, by its stored name."""
        stated = self._input_schemes
        usual = _rounding(next(filter(None, stated), None))
        if block := self._values.get("weight_block_size"):
            usual = replace(usual, group=block[-1])
        found = {}
        for name, dtype in stored_dtypes(self._checkpoint).items():
            # Where only some of the config's groups round their inputs, the packed weights are in the others.
            if (packed := _CODES.fullmatch(name)) and (all(stated) or not any(stated)):
                found[packed[1] or packed[3]] = usual
            elif dtype.startswith(("F8", "I8")) and not name.endswith(("_scale", "_scale_inv", "_zero_point")):
                found[name.removesuffix(".weight")] = usual
        for name in found:
            scale = self._largest(f"{name}.input_scale", f"{name}_input_scale", f"{name}.activation_scale")
            found[name] = replace(usual, scale=scale, zero=self._largest(f"{name}.input_zero_point") or 0.0)
        return found

    def cache(self, layer: int, states: str) -> Rounding:
        """`states` is "k" or "v". With no stored scale vLLM takes 1, and what that clips is a fault."""
        scheme = self._values.get("kv_cache_scheme")
        stated = Settings(scheme, f"{self._declared[0].source}, kv_cache_scheme") if isinstance(scheme, dict) else None
        if stated and stated.values.get("dynamic"):
            return _rounding(stated)
        endings = f".{states}_scale", ".kv_scale"
        names = [name for name in self._checkpoint.tensor_files if name.endswith(endings) and layer_of(name) == layer]
        stored = self._largest(*names)
        return replace(_rounding(stated), scale=stored or 1.0, clips=bool(stored))

    @property
    def _input_schemes(self) -> list[Settings | None]:
        return schemes(self._declared[0], "input_activations") if self._method == "compressed-tensors" else []

    def _largest(self, *names: str) -> float | None:
        stored = (whole(self._checkpoint, name) for name in names if name in self._checkpoint.tensor_files)
        return max((float(each.float().max()) for each in stored), default=None)


def _rounding(scheme: Settings | None) -> Rounding:
    if scheme is None:
        return Rounding()
    if scheme.integer("num_bits", 8) != 8:
        raise scheme.error("num_bits", "is not supported (supported: 8)")
    integer = scheme.choice("type", ["int", "float"], "int") == "int"
    return Rounding(integer, max(0, scheme.integer("group_size", 0, minimum=-1)))
