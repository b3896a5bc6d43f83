"""AWQ in its GEMM layout, from the format's definition. AutoAWQ is retired, and needs an older transformers."""

from collections.abc import Iterator
from functools import partial

import torch

from gaudi_models.errors import CheckpointError
from gaudi_models.inputs.checkpoint import Checkpoint
from gaudi_models.suite.reference.formats.encoded import Encoded
from gaudi_models.suite.reference.formats.gptq import fields, unsigned_words
from gaudi_models.suite.reference.formats.linears import Linears

_PARTS = ("qweight", "qzeros", "scales")
_FIELD_OF_OUTPUT = [0, 4, 1, 5, 2, 6, 3, 7]  # A word holds its even outputs first.


def weights(checkpoint: Checkpoint) -> Iterator[Encoded]:
    linears = Linears(checkpoint)
    for name in linears.packed:
        match shapes := [checkpoint.shape(f"{name}.{part}") for part in _PARTS]:
            case [(inputs, words), zeros, (groups, outputs)] if (
                zeros == (groups, words) and outputs == 8 * words and groups and inputs % groups == 0
            ):
                yield linears.encoded(name, _PARTS, inputs * outputs, partial(_dequantized, checkpoint, name))
            case _:
                raise CheckpointError(
                    f"{checkpoint.folder}: {name} is not packed as AWQ packs 4 bits: qweight, qzeros and scales are "
                    + ", ".join(str(list(shape)) for shape in shapes)
                )


def _dequantized(checkpoint: Checkpoint, name: str) -> torch.Tensor:
    def unpacked(part: str) -> torch.Tensor:
        codes = torch.from_numpy(fields(unsigned_words(checkpoint, f"{name}.{part}"), 4))
        return codes.unflatten(1, (-1, 8))[..., _FIELD_OF_OUTPUT].flatten(1)

    scales = checkpoint.read(f"{name}.scales").float()  # [groups, out]
    codes = unpacked("qweight").unflatten(0, (len(scales), -1))
    return ((codes - unpacked("qzeros")[:, None]) * scales[:, None]).flatten(0, 1).T
