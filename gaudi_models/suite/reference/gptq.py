"""Dequantising GPTQ for the reference, straight from the format's definition. The engine has its own code for it."""

import numpy
import torch

from gaudi_models.inputs.checkpoint import Checkpoint
from gaudi_models.inputs.gptq_format import layer_groups


def dequantized(checkpoint: Checkpoint, name: str) -> torch.Tensor:
    """The weight [out, in] of the linear `name`, in fp32."""
    assert checkpoint.gptq
    words, zero_words = (checkpoint.read(f"{name}.{part}").numpy().view(numpy.uint32) for part in ("qweight", "qzeros"))
    scales = checkpoint.read(f"{name}.scales").float().numpy()  # [groups, out]
    per_word = scales.shape[1] // zero_words.shape[1]
    levels = 2 ** (32 // per_word)
    rows, columns = numpy.arange(len(words) * per_word), numpy.arange(scales.shape[1])
    codes = words[rows // per_word] // (levels ** (rows % per_word)).astype(numpy.uint32)[:, None] % levels
    zeros = zero_words[:, columns // per_word] // levels ** (columns % per_word) % levels
    if checkpoint.gptq.version == 1:
        zeros = (zeros + 1) % levels
    group = layer_groups(checkpoint, name, len(rows)).numpy()
    weight = (codes.astype(numpy.float32) - zeros.astype(numpy.float32)[group]) * scales[group]
    return torch.from_numpy(weight).T.contiguous()
