"""GPTQ, straight from the format's definition. Our runtime has its own code for every step."""

from collections.abc import Iterator
from functools import partial

import numpy
import torch

from gaudi_models.errors import CheckpointError
from gaudi_models.inputs.checkpoint import Checkpoint
from gaudi_models.inputs.quantization import declarations
from gaudi_models.suite.reference.formats.encoded import Encoded
from gaudi_models.suite.reference.formats.linears import Linears


def weights(checkpoint: Checkpoint) -> Iterator[Encoded]:
    assert checkpoint.gptq
    linears = Linears(checkpoint)
    for name in linears.packed:
        _, inputs, outputs = _layout(checkpoint, name)
        parts = ("qweight", "qzeros", "scales", "g_idx")
        yield linears.encoded(name, parts, inputs * outputs, partial(dequantized, checkpoint, name))


def dequantized(checkpoint: Checkpoint, name: str) -> torch.Tensor:
    """Returns the weight [out, in] of the linear `name`, in fp32."""
    assert checkpoint.gptq
    bits, inputs, _ = _layout(checkpoint, name)
    words, zero_words = (unsigned_words(checkpoint, f"{name}.{part}") for part in ("qweight", "qzeros"))
    if checkpoint.gptq.by_word:
        zeros = fields(zero_words + numpy.uint32((2**32 - 1) // (2**bits - 1)), bits)  # a one in each field
    else:
        zeros = (fields(zero_words, bits) + int(checkpoint.gptq.version == 1)) % 2**bits
    scales = checkpoint.read(f"{name}.scales").float().numpy()  # [groups, out]
    group = _groups(checkpoint, name, inputs, len(scales))
    return torch.from_numpy((fields(words.T, bits) - zeros.T[:, group]) * scales.T[:, group])


def unsigned_words(checkpoint: Checkpoint, name: str) -> numpy.ndarray:
    if (words := checkpoint.read(name)).dtype != torch.int32:
        raise CheckpointError(f"{checkpoint.folder}: {name} is {words.dtype}, and only words of int32 can be decoded")
    return words.numpy().view(numpy.uint32)


def fields(words: numpy.ndarray, bits: int) -> numpy.ndarray:
    """Splits words [rows, n] into fp32 codes [rows, n * 32 / bits], the lowest bits first."""
    places = (2 ** numpy.arange(0, 32, bits)).astype(numpy.uint32)
    return (words[..., None] // places % 2**bits).reshape(len(words), -1).astype(numpy.float32)


def _layout(checkpoint: Checkpoint, name: str) -> tuple[int, int, int]:
    """Returns the layer's bits, inputs and outputs. Each layer may have its own bits."""
    shapes = [checkpoint.shape(f"{name}.{part}") for part in ("qweight", "qzeros", "scales")]
    match shapes:
        case [(words, outputs), (groups, zero_words), scales] if scales == (groups, outputs):
            for bits in (2, 4, 8):
                if zero_words * 32 == outputs * bits:
                    return bits, words * 32 // bits, outputs
    raise CheckpointError(
        f"{checkpoint.folder}: {name} is not packed as GPTQ packs 2, 4 or 8 bits: qweight, qzeros and scales are "
        + ", ".join(str(list(shape)) for shape in shapes)
    )


def _groups(checkpoint: Checkpoint, name: str, inputs: int, count: int) -> numpy.ndarray:
    """Returns each input's group."""
    if f"{name}.g_idx" in checkpoint.tensor_files:
        stored = checkpoint.read(f"{name}.g_idx").long().numpy()
        if stored.shape != (inputs,) or stored.min() < 0 or stored.max() >= count:
            raise CheckpointError(
                f"{checkpoint.folder}: {name}.g_idx must give each of {inputs} inputs one of {count} groups"
            )
        if stored.any():  # Some old packers left it at zero.
            return stored
    stated = [each.values.get("group_size") for each in declarations(checkpoint)]
    # A layer may have a size of its own. Only the last group can be short.
    for size in (*stated, *(2**power for power in range(20)), inputs // count):
        if type(size) is int and (count - 1) * size < inputs <= count * size:
            if size not in stated and inputs % (32 * count) == 0:
                size = inputs // count
            return numpy.arange(inputs) // size
    raise CheckpointError(f"{checkpoint.folder}: the {inputs} inputs of {name} do not fall into its {count} groups")
