"""Weights that are a code times a scale: plain FP8, block FP8 and ModelOpt's FP8."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from gaudi_models.errors import CheckpointError
from gaudi_models.inputs.checkpoint import Checkpoint
from gaudi_models.inputs.quantization import USUAL_BLOCK, declarations, stored_dtypes
from gaudi_models.suite.reference.formats.encoded import Encoded, whole

FP8_DTYPES = ("F8_E4M3", "F8_E5M2")
# DeepSeek's "inv" multiplies too. Stacked experts have no ".weight" in their names.
_SCALE_ENDINGS = ("_scale", "_scale_inv", "_weight_scale")


def fp8_weights(checkpoint: Checkpoint) -> Iterator[Encoded]:
    stated = (each.integers("weight_block_size") for each in declarations(checkpoint) if each.has("weight_block_size"))
    blocks = next(stated, [USUAL_BLOCK])
    for name, dtype in stored_dtypes(checkpoint).items():
        scales = [name + ending for ending in _SCALE_ENDINGS if name + ending in checkpoint.tensor_files]
        if dtype in FP8_DTYPES and scales:
            decode = partial(_dequantized, checkpoint, name, scales[0], blocks)
            yield Encoded(name, (name, scales[0]), 4 * math.prod(checkpoint.shape(name)), decode)


def _dequantized(checkpoint: Checkpoint, name: str, scale_name: str, blocks: Sequence[int]) -> Tensor:
    codes = whole(checkpoint, name).float()
    scale, sizes = scale_grid(checkpoint, scale_name, codes.shape, blocks)
    return codes.mul_(spread(scale, sizes, codes.shape))


def scale_grid(
    checkpoint: Checkpoint, name: str, shape: Sequence[int], blocks: Sequence[int]
) -> tuple[Tensor, list[int]]:
    """Returns the scales with as many axes as the weight, and how many codes share one along each axis.

    `blocks` are the sizes that the config states. The shapes alone do not tell, since the last block may be short.
    """
    stored = whole(checkpoint, name)
    if not stored.is_floating_point():
        raise CheckpointError(f"{checkpoint.folder}: {name} is {stored.dtype}; only float scales can be decoded")
    scale = stored.float()
    if scale.dim() == 4 and len(shape) == 2:  # ModelOpt's blocks are [rows, 1, columns, 1].
        scale = scale.squeeze((1, 3))
    elif scale.numel() == 1 or scale.shape == tuple(shape[:1]):
        scale = scale.reshape(-1, *[1] * (len(shape) - 1))
    sizes = []
    for axis, (length, count) in enumerate(zip(shape, scale.shape, strict=False)):
        stated = blocks[::-1] if axis == len(shape) - 1 else blocks  # A config states [rows, columns].
        sizes.append(next((size for size in (length, 1, *stated) if size > 0 and -(-length // size) == count), 0))
    if scale.dim() != len(shape) or not all(sizes):
        raise CheckpointError(
            f"{checkpoint.folder}: {name} has shape {list(stored.shape)}, which does not fit a weight of {list(shape)} "
            f"by tensor, by channel or in blocks of {list(blocks)}"
        )
    return scale, sizes


def spread(grid: Tensor, sizes: Sequence[int], shape: Sequence[int]) -> Tensor:
    """Returns each code's own value of the grid, as far as broadcasting does not give it."""
    for axis, (size, length) in enumerate(zip(sizes, shape, strict=True)):
        if 1 < size < length:
            grid = grid.index_select(axis, torch.arange(length) // size)
    return grid
