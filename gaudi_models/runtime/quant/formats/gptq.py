"""GPTQ, whose words hold neighbouring inputs."""

import torch
from torch import Tensor

from gaudi_models.inputs.gptq_format import layer_bits, layer_groups
from gaudi_models.runtime.backends.packed import Codes
from gaudi_models.runtime.parallel.plan import picked
from gaudi_models.runtime.quant.formats.stored import Grouped, StoredLinear, unpacked


def read(linear: StoredLinear) -> Grouped:
    checkpoint, inputs, scales = linear.checkpoint, linear.inputs, linear.part("scales")
    assert checkpoint.gptq
    bits, width = layer_bits(checkpoint, linear.name)
    outputs = linear.outputs("qweight", (scales.shape[1], width))
    codes = unpacked(picked(linear.words("qweight"), 1, outputs).T, bits, inputs).T
    stored = unpacked(linear.words("qzeros"), bits)
    stored = _without_borrows(stored, bits) if checkpoint.gptq.by_word else stored
    zeros = zero_points(picked(stored, 1, outputs), bits, checkpoint.gptq.version)
    groups = picked(layer_groups(checkpoint, linear.name, width), 0, inputs)
    return Grouped(Codes(codes, zeros, picked(scales, 1, outputs).float(), bits), groups)


def _without_borrows(stored: Tensor, bits: int) -> Tensor:
    """Gives each zero-point [groups, out] back the one that its lower neighbour in the word borrowed."""
    fields = stored.int().unflatten(1, (-1, 32 // bits))
    for place in range(1, fields.shape[2]):
        fields[..., place] += fields[..., place - 1] >= 2**bits - 1
    return (fields.flatten(1) % 2**bits).to(torch.uint8)


def zero_points(stored: Tensor, bits: int, version: int) -> Tensor:
    """Version 1 stores one less, so a zero-point of 0 is there as the largest code."""
    return stored if version == 2 else (stored + 1) & (2**bits - 1)
