"""Reading pre-quantised linears. Each reader gives one rank's share as codes, and none is the reference's."""

from gaudi_models.errors import CheckpointError
from gaudi_models.runtime.models.placement import codes_of
from gaudi_models.runtime.quant.formats import awq, compressed, fp8, gptq, mxfp4
from gaudi_models.runtime.quant.formats.stored import Grouped, StoredLinear

_READERS = {
    ("gptq", "qweight"): gptq.read,
    ("awq", "qweight"): awq.read,
    ("compressed-tensors", "weight_packed"): compressed.read_packed,
    ("compressed-tensors", "weight"): compressed.read_bytes,
    ("fp8", "weight"): fp8.read,
    ("modelopt", "weight"): fp8.read,
    ("mxfp4", "blocks"): mxfp4.read,
}


def read_codes(linear: StoredLinear) -> Grouped:
    checkpoint = linear.checkpoint
    part = codes_of(checkpoint, linear.name)
    if not (read := _READERS.get((checkpoint.quantization, part))):
        stored = checkpoint.place(f"{linear.name}.{part}").stored
        raise CheckpointError(f"{checkpoint.folder}: {stored} is not how {checkpoint.quantization} stores a weight")
    return read(linear)
