"""MXFP4 as gpt-oss ships its experts, decoded by transformers' own function. bf16 holds each value exactly."""

import math
from collections.abc import Iterator
from functools import partial

import torch

from gaudi_models.errors import CheckpointError
from gaudi_models.inputs.checkpoint import Checkpoint
from gaudi_models.inputs.quantization import stored_dtypes
from gaudi_models.suite.reference.formats.encoded import Encoded


def weights(checkpoint: Checkpoint) -> Iterator[Encoded]:
    dtypes = stored_dtypes(checkpoint)
    for name in (name.removesuffix("_blocks") for name in dtypes if name.endswith("_blocks")):
        parts = f"{name}_blocks", f"{name}_scales"
        blocks, scales = map(checkpoint.shape, parts)
        if len(scales) != 3 or blocks != (*scales, 16) or {dtypes[part] for part in parts} != {"U8"}:
            raise CheckpointError(
                f"{checkpoint.folder}: {name} is not packed as MXFP4 packs, in bytes with 16 to a scale: "
                f"its blocks are {list(blocks)}, and its scales {list(scales)}"
            )
        yield Encoded(name, parts, 4 * math.prod(blocks), partial(_dequantized, checkpoint, *parts))


def _dequantized(checkpoint: Checkpoint, blocks: str, scales: str) -> torch.Tensor:
    """Returns [experts, in, out]. One expert is decoded at a time, since the function's indices are large."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    experts, outputs, groups = checkpoint.shape(scales)
    weight = torch.empty(experts, 32 * groups, outputs, dtype=torch.bfloat16)
    for expert in range(experts):
        codes, powers = (checkpoint.read(name, (slice(expert, expert + 1),)) for name in (blocks, scales))
        # Some releases transpose the result, and others do not. One long row reads the same either way.
        row = convert_moe_packed_tensors(codes.view(1, 1, -1, 16), powers.view(1, 1, -1))
        weight[expert] = row.view(outputs, -1).T
    return weight
