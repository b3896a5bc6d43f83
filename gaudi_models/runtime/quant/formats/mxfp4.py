"""MXFP4, in which each 32 floats of four bits share a power of two."""

import torch

from gaudi_models.runtime.backends.packed import Codes
from gaudi_models.runtime.parallel.plan import picked
from gaudi_models.runtime.quant.formats.stored import Grouped, StoredLinear, unpacked

_GROUP, _EXPONENT_BIAS = 32, 127


def read(linear: StoredLinear) -> Grouped:
    blocks, powers = linear.part("blocks"), linear.part("scales")
    is_bytes = blocks.dtype == powers.dtype == torch.uint8
    if not is_bytes or powers.dim() != 2 or blocks.shape != (*powers.shape, _GROUP // 2):
        shapes = f"its blocks are {list(blocks.shape)}, and its scales {list(powers.shape)}"
        raise linear.error(f"is not packed as MXFP4 packs, in bytes with 16 to a scale: {shapes}")
    outputs = linear.outputs("blocks", (len(powers), _GROUP * powers.shape[1]))
    codes = unpacked(picked(blocks, 0, outputs).flatten(1), 4, linear.inputs)
    scales = (picked(powers, 0, outputs).float() - _EXPONENT_BIAS).exp2()
    return Grouped(Codes(codes.T, None, scales.T, 4), torch.tensor(linear.inputs) // _GROUP)
