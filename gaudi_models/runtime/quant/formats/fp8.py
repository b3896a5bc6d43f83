"""FP8 codes with a grid of scales, as compressed-tensors, DeepSeek and ModelOpt all store them."""

import torch

from gaudi_models.errors import LackingError
from gaudi_models.inputs.quantization import stated_blocks
from gaudi_models.runtime.backends.fp8 import FP8
from gaudi_models.runtime.backends.packed import Codes
from gaudi_models.runtime.parallel.plan import picked
from gaudi_models.runtime.quant.formats.grid import read_grid
from gaudi_models.runtime.quant.formats.stored import Grouped, StoredLinear

_NAN = 0x7F  # with either sign


def read(linear: StoredLinear) -> Grouped:
    if (stored := linear.part("weight")).dtype != FP8:
        raise LackingError(str(linear.error(f"is {stored.dtype}, and only E4M3 is supported")))
    outputs = linear.outputs("weight", stored.shape)
    grid = read_grid(linear, stored.shape, stated_blocks(linear.checkpoint))
    codes = picked(picked(stored.view(torch.uint8), 1, linear.inputs), 0, outputs)
    if (codes & _NAN).max() == _NAN:
        raise linear.error("holds NaN")
    weight = Codes(codes.T, None, grid.by_group(grid.scales, outputs), 8)
    return Grouped(weight, torch.tensor(linear.inputs) // grid.width)
