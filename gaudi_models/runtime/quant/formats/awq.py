"""AWQ's GEMM layout, in which a word holds eight neighbouring outputs: the even ones, and then the odd ones."""

import torch
from torch import Tensor

from gaudi_models.runtime.backends.packed import Codes
from gaudi_models.runtime.parallel.plan import picked
from gaudi_models.runtime.quant.formats.stored import Grouped, StoredLinear, unpacked


def read(linear: StoredLinear) -> Grouped:
    words, zero_words, scales = linear.words("qweight"), linear.words("qzeros"), linear.part("scales")
    (width, count), groups = words.shape, len(zero_words)
    if zero_words.shape[1] != count or scales.shape != (groups, 8 * count) or not groups or width % groups:
        shapes = ", ".join(str(list(each.shape)) for each in (words, zero_words, scales))
        raise linear.error(f"is not packed as AWQ packs 4 bits: qweight, qzeros and scales are {shapes}")
    outputs = linear.outputs("qweight", (8 * count, width))
    codes, zeros = (picked(_in_order(each), 1, outputs) for each in (picked(words, 0, linear.inputs), zero_words))
    weight = Codes(codes, zeros, picked(scales, 1, outputs).float(), 4)
    return Grouped(weight, torch.tensor(linear.inputs) // (width // groups))


def _in_order(words: Tensor) -> Tensor:
    return unpacked(words, 4).unflatten(1, (-1, 2, 4)).transpose(2, 3).flatten(1)
