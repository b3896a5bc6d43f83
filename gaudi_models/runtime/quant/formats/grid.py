"""Scales that are laid over a weight as a grid: one in all, one for each output, or one for each block."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gaudi_models.runtime.quant.formats.stored import StoredLinear


class Grid(NamedTuple):
    scales: Tensor  # [rows, columns]
    height: int  # outputs in a row
    width: int  # inputs in a column

    def by_group(self, values: Tensor, outputs: Sequence[int]) -> Tensor:
        """From one value for each scale to [groups, outputs]."""
        return values.reshape(self.scales.shape)[torch.tensor(outputs) // self.height].T


def read_grid(linear: StoredLinear, stored_shape: Sequence[int], blocks: Sequence[Sequence[int]]) -> Grid:
    """`blocks` are the heights and widths that the config states. No shape tells them, since the last may be short."""
    part = next(filter(linear.has, ("weight_scale", "weight_scale_inv")), None)  # DeepSeek's "inv" multiplies too.
    if part is None:
        raise linear.error("holds codes, and has no weight_scale")
    if not (stored := linear.part(part)).is_floating_point():
        raise linear.error(f"has scales of {stored.dtype}, and only floats are supported")
    # ModelOpt's blocks are [rows, 1, columns, 1].
    scales = stored.float().reshape(len(stored) if stored.dim() else 1, -1)
    outputs, inputs = stored_shape
    for height, width in ((outputs, inputs), (1, inputs), *blocks):
        if min(height, width) > 0 and scales.shape == (-(-outputs // height), -(-inputs // width)):
            return Grid(scales, height, width)
    ways = f"by tensor, by channel or in blocks of {[list(each) for each in blocks]}"
    raise linear.error(f"has scales of {list(stored.shape)}, which do not fit a weight of {list(stored_shape)} {ways}")
