"""Choosing the pass for a checkpoint and a run."""

from gaudi_models.backends.base import Backend
from gaudi_models.errors import OptionError
from gaudi_models.parallel.group import RankGroup
from gaudi_models.quant.base import QuantizingPass
from gaudi_models.quant.fp8 import Fp8Pass
from gaudi_models.quant.gptq import GptqPass
from gaudi_models.quant.lists import check_lists
from gaudi_models.weights import WeightReader


def choose_pass(reader: WeightReader, backend: Backend, group: RankGroup) -> QuantizingPass | None:
    checkpoint, options = reader.checkpoint, backend.options
    if checkpoint.gptq and options.fp8:
        raise OptionError(f"{checkpoint.folder} is quantised with GPTQ already; unset QUANT_CONFIG")
    if checkpoint.gptq:
        return GptqPass(reader, backend, checkpoint.gptq)
    if options.fp8:
        check_lists(options.fp8, checkpoint.config)
    return Fp8Pass(reader, backend, group, options.quantizes) if options.quantizes else None
