"""compressed-tensors' integers, as bytes or packed into words. Both are stored with a sign."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gaudi_models.errors import LackingError
from gaudi_models.inputs.quantization import stated_blocks, weight_schemes
from gaudi_models.runtime.backends.packed import Codes
from gaudi_models.runtime.parallel.plan import picked
from gaudi_models.runtime.quant.formats import fp8
from gaudi_models.runtime.quant.formats.grid import Grid, read_grid
from gaudi_models.runtime.quant.formats.stored import Grouped, StoredLinear, unpacked


def read_packed(linear: StoredLinear) -> Grouped:
    words, shape = linear.words("weight_packed"), linear.part("weight_shape").flatten().tolist()
    outputs = linear.outputs("weight_packed", shape)
    stated = {each.integer("num_bits", 8) for each in weight_schemes(linear.checkpoint)}
    if len(fitting := [bits for bits in stated if words.shape == (shape[0], -(-shape[1] * bits // 32))]) != 1:
        raise linear.error(f"has words of {list(words.shape)}, which are not {shape} packed with the config's num_bits")
    if (bits := fitting[0]) not in (4, 8):
        raise LackingError(str(linear.error(f"has {bits} bits, and only 4 and 8 are supported")))
    return _grouped(linear, unpacked(picked(words, 0, outputs), bits, linear.inputs), bits, shape, outputs)


def read_bytes(linear: StoredLinear) -> Grouped:
    if (stored := linear.part("weight")).dtype != torch.int8:
        if linear.has("weight_zero_point") and linear.part("weight_zero_point").float().any():
            raise LackingError(str(linear.error("is in FP8 with zero-points, which is not supported")))
        return fp8.read(linear)
    outputs = linear.outputs("weight", stored.shape)
    return _grouped(
        linear, _unsigned(picked(picked(stored, 1, linear.inputs), 0, outputs), 8), 8, stored.shape, outputs
    )


def _grouped(linear: StoredLinear, codes: Tensor, bits: int, shape: Sequence[int], outputs: Sequence[int]) -> Grouped:
    grid = read_grid(linear, shape, stated_blocks(linear.checkpoint))
    zeros, scales = (grid.by_group(each, outputs) for each in (_zeros(linear, grid, bits), grid.scales))
    return Grouped(Codes(codes.T, zeros, scales, bits), picked(_groups(linear, grid, shape[1]), 0, linear.inputs))


def _zeros(linear: StoredLinear, grid: Grid, bits: int) -> Tensor:
    may_be_symmetric = any(each.flag("symmetric", True) for each in weight_schemes(linear.checkpoint))
    if may_be_symmetric and not linear.has("weight_zero_point"):
        return _unsigned(torch.zeros_like(grid.scales), bits)
    if (zeros := linear.part("weight_zero_point")).dtype == torch.int32:  # packed along the outputs
        zeros = unpacked(linear.words("weight_zero_point").T, bits).T[: len(grid.scales)]
    else:
        zeros = _unsigned(zeros, bits)
    if zeros.numel() != grid.scales.numel():
        raise linear.error("does not have one zero-point for each scale")
    return zeros


def _groups(linear: StoredLinear, grid: Grid, width: int) -> Tensor:
    in_order = torch.arange(width) // grid.width
    orders = [each.values.get("actorder") for each in weight_schemes(linear.checkpoint)]
    if not (linear.has("weight_g_idx") or all(each in ("group", "dynamic", True) for each in orders)):
        return in_order
    if ((stored := linear.part("weight_g_idx").long()) == -1).all():  # It was never filled in.
        return in_order
    if not stored.sort().values.equal(in_order):
        raise linear.error(f"has a weight_g_idx that does not put {grid.width} of {width} inputs in each group")
    return stored


def _unsigned(codes: Tensor, bits: int) -> Tensor:
    return (codes.short() + 2 ** (bits - 1)).to(torch.uint8)
