"""Recognising a GPTQ checkpoint, from its config or, in old ones that have none, from its tensors."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from gaudi_models.errors import CheckpointError, LackingError
from gaudi_models.inputs.quantization import declarations
from gaudi_models.inputs.settings import Settings

if TYPE_CHECKING:
    from gaudi_models.inputs.checkpoint import Checkpoint

BITS = (4, 8)
_VERSIONS = {"gptq": 1, "gptq_v2": 2}
# auto-round names the layout after the kernel that reads it.
_AUTO_ROUND_VERSIONS = {"auto_round:gptqmodel": 2, "auto_round": 2}
_AUTO_ROUND_VERSIONS |= dict.fromkeys(("auto_round:auto_gptq", "auto_round:gptq", "auto_gptq", "auto"), 1)


@dataclass(frozen=True)
class GptqFormat:
    """A weight's own tensors tell all but how its zero-points are stored."""

    version: int  # 1 stores each zero-point minus one
    bits: int
    group_size: int
    act_order: bool
    inferred: bool
    by_word: bool = False  # Version 1's ones were taken off whole words, so a zero-point of 0 borrowed from the next.

    def __str__(self) -> str:
        how = "inferred from the tensors, since there is no quantisation config" if self.inferred else "as configured"
        order = "act-order" if self.act_order else "no act-order"
        return f"GPTQ, {self.bits} bits, group size {self.group_size}, {order}, format v{self.version} ({how})"


def read_gptq_format(checkpoint: "Checkpoint") -> GptqFormat | None:
    """Returns None for plain weights and for any other format."""
    if checkpoint.quantization != "gptq":
        return None
    declared = _declared(checkpoint)
    names = sorted(name.removesuffix(".qweight") for name in checkpoint.tensor_files if name.endswith(".qweight"))
    if not names:
        if declared:
            raise CheckpointError(f"{declared.source} says GPTQ, and no weight is packed as `qweight`")
        return None
    name = names[0]
    bits, inputs = layer_bits(checkpoint, name)
    groups = layer_groups(checkpoint, name, inputs)
    # A symmetric weight's zero-point is the middle code, which tells the two versions apart.
    middle = sum(2 ** (bits - 1) << shift for shift in range(0, 32, bits)) - 2**32
    stores_the_middle = bool((checkpoint.read(f"{name}.qzeros") == middle).all())
    version = _declared_version(declared) if declared else 1 + stores_the_middle
    if version == 1 and stores_the_middle and declared and declared.flag("sym", True):
        raise CheckpointError(
            f'{declared.source} implies format v1, and {name} has the zeros of v2; set "checkpoint_format": "gptq_v2"'
        )
    size, act_order = int((groups == 0).sum()), bool((groups.diff() < 0).any())
    by_word = version == 1 and any(map(_subtracts_by_word, declarations(checkpoint)))
    return GptqFormat(version, bits, size, act_order, declared is None, by_word)


def layer_bits(checkpoint: "Checkpoint", name: str) -> tuple[int, int]:
    """And its number of inputs."""
    shapes = [checkpoint.shape(f"{name}.{part}") for part in ("qweight", "qzeros", "scales")]
    if all(len(shape) == 2 and min(shape) for shape in shapes):
        (words, outputs), (groups, zero_words), scales = shapes
        bits, rest = divmod(32 * zero_words, outputs)
        if scales == (groups, outputs) and not rest:
            if bits not in BITS:
                raise LackingError(f"{checkpoint.folder}: {name} has {bits} bits; GPTQ is supported with 4 and 8")
            return bits, words * 32 // bits
    found = ", ".join(str(list(shape)) for shape in shapes)
    raise CheckpointError(
        f"{checkpoint.folder}: {name} is not packed as GPTQ packs: qweight, qzeros and scales are {found}"
    )


def layer_groups(checkpoint: "Checkpoint", name: str, inputs: int) -> Any:
    """Each input's group, as a tensor."""
    import torch

    count = checkpoint.shape(f"{name}.scales")[0]
    if f"{name}.g_idx" in checkpoint.tensor_files:
        groups = checkpoint.read(f"{name}.g_idx").long()
        if groups.shape != (inputs,) or not 0 <= groups.min() <= groups.max() < count:
            raise CheckpointError(
                f"{checkpoint.folder}: {name}.g_idx must give each of {inputs} inputs one of {count} groups"
            )
        if groups.any():  # some old packers left it at zero
            return groups
    declared = _declared(checkpoint)
    stated = declared.values.get("group_size") if declared else None
    even = -(-inputs // count)
    # With nothing stated and a last group that is short, the others are the next power of two.
    sizes = (stated, even if inputs % (32 * count) == 0 else None, 1 << (even - 1).bit_length(), even)
    return torch.arange(inputs) // next(n for n in sizes if isinstance(n, int) and n > 0 and -(-inputs // n) == count)


def _declared(checkpoint: "Checkpoint") -> Settings | None:
    return next(iter(declarations(checkpoint)), None)


def _declared_version(declared: Settings) -> int:
    if "auto-round" in str(declared.values.get("quant_method")):
        backend = str(declared.values.get("backend") or "auto")  # Its early releases name only the kernel.
        implied = "auto_round" if backend.startswith("auto_round") and "gptq" not in backend else "auto"
        return _AUTO_ROUND_VERSIONS[declared.choice("packing_format", _AUTO_ROUND_VERSIONS, implied)]
    declared.refuse("is_marlin_format", harmless=False)
    key = "checkpoint_format" if declared.has("checkpoint_format") else "format"
    return _VERSIONS[declared.choice(key, _VERSIONS, "gptq")]


def _subtracts_by_word(declared: Settings) -> bool:
    """GPTQModel does, as does AutoGPTQ since it signs its files. The tensors cannot show it."""
    meta = declared.values.get("meta")
    makers = str([meta.get("quantizer"), meta.get("packer")]).lower() if isinstance(meta, dict) else ""
    return declared.has("pack_dtype") or "gptqmodel" in makers or "autogptq" in makers
