"""Choosing the pass for a checkpoint and a run."""

from gaudi_models.errors import OptionError
from gaudi_models.inputs.checkpoint import Checkpoint
from gaudi_models.inputs.quantization import UNKNOWN, declarations, quantization_of
from gaudi_models.runtime.backends.base import Backend
from gaudi_models.runtime.models import UnsupportedError, naming_other_engines
from gaudi_models.runtime.parallel.group import RankGroup
from gaudi_models.runtime.quant.base import QuantizingPass
from gaudi_models.runtime.quant.fp8 import Fp8Pass
from gaudi_models.runtime.quant.gptq import GptqPass
from gaudi_models.runtime.quant.lists import check_lists
from gaudi_models.runtime.weights import WeightReader


def require_known_format(checkpoint: Checkpoint) -> None:
    """Some formats are declared in a file of their own, which the family's reader does not see."""
    with naming_other_engines():
        name = quantization_of(checkpoint)
    # Tensors of no known format are named when they are placed or read.
    if name not in ("", "gptq") and (name != UNKNOWN or declarations(checkpoint)):
        raise UnsupportedError(f"{checkpoint.folder} is quantised as {name}, which is not supported (supported: gptq)")


def choose_pass(reader: WeightReader, backend: Backend, group: RankGroup) -> QuantizingPass | None:
    checkpoint, options = reader.checkpoint, backend.options
    if checkpoint.gptq and options.fp8:
        raise OptionError(f"{checkpoint.folder} is quantised with GPTQ already; unset QUANT_CONFIG")
    if checkpoint.gptq:
        return GptqPass(reader, backend, checkpoint.gptq)
    if options.fp8:
        check_lists(options.fp8, checkpoint.config)
    return Fp8Pass(reader, backend, group, options.quantizes) if options.quantizes else None
