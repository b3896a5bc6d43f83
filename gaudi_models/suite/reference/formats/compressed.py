"""compressed-tensors: FP8 and int8 weights, and those packed into words.

Its own library decodes them where it is installed. It is no requirement, since its recent releases would replace
Gaudi's torch. Without it, the same steps follow the format's definition.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gaudi_models.errors import CheckpointError
from gaudi_models.inputs.checkpoint import Checkpoint
from gaudi_models.inputs.quantization import stored_dtypes, weight_schemes
from gaudi_models.inputs.settings import Settings
from gaudi_models.suite.reference.formats.encoded import Encoded, whole
from gaudi_models.suite.reference.formats.gptq import fields, unsigned_words
from gaudi_models.suite.reference.formats.scaled import FP8_DTYPES, scale_grid, spread

_PARTS = ("scale", "zero_point", "g_idx", "shape")


def weights(checkpoint: Checkpoint) -> Iterator[Encoded]:
    stated = weight_schemes(checkpoint)
    for stored, dtype in stored_dtypes(checkpoint).items():
        name = stored.removesuffix("_packed")
        holds_codes = dtype == "I32" if name != stored else dtype in (*FP8_DTYPES, "I8")
        if holds_codes and f"{name}_scale" in checkpoint.tensor_files:
            shape = checkpoint.shape(name) if name == stored else whole(checkpoint, f"{name}_shape").tolist()
            parts = stored, *(f"{name}_{part}" for part in _PARTS)
            yield Encoded(name, parts, 4 * math.prod(shape), partial(_dequantized, checkpoint, name, shape, stated))


def _dequantized(checkpoint: Checkpoint, name: str, shape: Sequence[int], stated: list[Settings]) -> Tensor:
    blocks = [size for each in stated for size in each.integers("block_structure")]
    blocks += [each.integer("group_size", minimum=-1) for each in stated if each.has("group_size")]
    scale, sizes = scale_grid(checkpoint, f"{name}_scale", shape, blocks)
    bits = [each.integer("num_bits", 8) for each in stated]
    is_packed = f"{name}_packed" in checkpoint.tensor_files
    codes = _unpacked(checkpoint, f"{name}_packed", shape, bits, 1) if is_packed else whole(checkpoint, name)
    zero = torch.zeros_like(scale)
    if f"{name}_zero_point" in checkpoint.tensor_files or not any(each.flag("symmetric", True) for each in stated):
        zero = whole(checkpoint, f"{name}_zero_point")
        if zero.dtype == torch.int32:
            zero = _unpacked(checkpoint, f"{name}_zero_point", scale.shape, bits, 0)
        if zero.numel() != scale.numel():
            raise CheckpointError(f"{checkpoint.folder}: {name} does not have one zero-point for each scale")
    order = _order(checkpoint, name, shape[-1], sizes[-1], stated)
    codes, zero = codes.float()[..., order], zero.float().reshape(scale.shape)
    if _has_library() and codes.dim() == 2:
        weight = _by_the_library(codes, scale, zero, sizes)
    else:
        weight = (codes - spread(zero, sizes, shape)) * spread(scale, sizes, shape)
    return weight[..., order.argsort()]


def _order(checkpoint: Checkpoint, name: str, inputs: int, size: int, stated: list[Settings]) -> Tensor:
    """Returns the inputs in the order of their groups. The library's recent releases no longer read act-order."""
    by_group = all(each.values.get("actorder") in ("group", "dynamic", True) for each in stated)
    if not (by_group or f"{name}_g_idx" in checkpoint.tensor_files):
        return torch.arange(inputs)
    groups = whole(checkpoint, f"{name}_g_idx").long()
    if (groups == -1).all():  # It was never filled in.
        return torch.arange(inputs)
    if not groups.sort().values.equal(torch.arange(inputs) // size):
        raise CheckpointError(f"{checkpoint.folder}: {name}_g_idx must put {size} of {inputs} inputs in each group")
    return groups.argsort(stable=True)


def _unpacked(checkpoint: Checkpoint, name: str, shape: Sequence[int], stated_bits: list[int], axis: int) -> Tensor:
    """Returns signed codes of this shape, from words along this axis."""
    found = checkpoint.shape(name)

    def fits(bits: int) -> bool:
        return list(found) == [-(-length * bits // 32) if each == axis else length for each, length in enumerate(shape)]

    if len(shape) != 2 or len(fitting := set(filter(fits, stated_bits))) != 1:
        raise CheckpointError(
            f"{checkpoint.folder}: {name} has shape {list(found)}, which is not a matrix of {list(shape)} "
            f"packed with the config's num_bits"
        )
    [bits], words = fitting, unsigned_words(checkpoint, name)
    if _has_library():
        from compressed_tensors.compressors import unpack_from_int32

        return unpack_from_int32(whole(checkpoint, name), bits, torch.Size(shape), packed_dim=axis)
    codes = fields(words, bits) if axis else fields(words.T, bits).T
    return torch.from_numpy(codes[: shape[0], : shape[1]] - 2 ** (bits - 1))


def _by_the_library(codes: Tensor, scale: Tensor, zero: Tensor, sizes: Sequence[int]) -> Tensor:
    """Every strategy is a case of its blocks. Its older releases need the last ones filled up."""
    from compressed_tensors.quantization import QuantizationArgs
    from compressed_tensors.quantization.lifecycle.forward import dequantize

    rows, columns = codes.shape
    blocks: dict[str, Any] = {"strategy": "block", "block_structure": list(sizes)}
    filled = F.pad(codes, (0, -columns % sizes[1], 0, -rows % sizes[0]))
    return dequantize(filled, scale, zero, QuantizationArgs(**blocks), torch.float32)[:rows, :columns]


def _has_library() -> bool:
    return find_spec("compressed_tensors") is not None
