"""Choosing the pass for a checkpoint and a run."""

from gaudi_models.errors import CheckpointError, OptionError
from gaudi_models.inputs.quantization import quantization_of
from gaudi_models.runtime.backends.base import Backend
from gaudi_models.runtime.parallel.group import RankGroup
from gaudi_models.runtime.quant.base import QuantizingPass
from gaudi_models.runtime.quant.fp8 import Fp8Pass
from gaudi_models.runtime.quant.gptq import GptqPass
from gaudi_models.runtime.quant.lists import check_lists
from gaudi_models.runtime.weights import WeightReader


def choose_pass(reader: WeightReader, backend: Backend, group: RankGroup) -> QuantizingPass | None:
    checkpoint, options = reader.checkpoint, backend.options
    if (method := quantization_of(checkpoint)) not in ("", "gptq"):
        raise CheckpointError(
            f"{checkpoint.folder} is quantised as {method}, and our own models load only GPTQ; "
            "judge it with another --engine, or from a recording"
        )
    if checkpoint.gptq and options.fp8:
        raise OptionError(f"{checkpoint.folder} is quantised with GPTQ already; unset QUANT_CONFIG")
    if checkpoint.gptq:
        return GptqPass(reader, backend, checkpoint.gptq)
    if options.fp8:
        check_lists(options.fp8, checkpoint.config)
    return Fp8Pass(reader, backend, group, options.quantizes) if options.quantizes else None
