"""Choosing the pass for a checkpoint and a run."""

from gaudi_models.errors import OptionError
from gaudi_models.inputs.checkpoint import Checkpoint
from gaudi_models.inputs.format_variants import refuse_other_variants
from gaudi_models.inputs.quantization import FORMATS, UNKNOWN, declarations
from gaudi_models.runtime.backends.base import Backend
from gaudi_models.runtime.models import UnsupportedError, naming_other_engines
from gaudi_models.runtime.parallel.group import RankGroup
from gaudi_models.runtime.quant.base import QuantizingPass
from gaudi_models.runtime.quant.fp8 import Fp8Pass
from gaudi_models.runtime.quant.lists import check_lists
from gaudi_models.runtime.quant.packed import PackedPass
from gaudi_models.runtime.weights import WeightReader


def require_known_format(checkpoint: Checkpoint) -> None:
    """Some formats are declared in a file of their own, which the family's reader does not see."""
    with naming_other_engines():
        name = checkpoint.quantization
        refuse_other_variants(checkpoint)
    # Tensors of no known format are named when they are placed or read.
    if name not in ("", *FORMATS) and (name != UNKNOWN or declarations(checkpoint)):
        supported = f"(supported: {', '.join(FORMATS)})"
        raise UnsupportedError(f"{checkpoint.folder} is quantised as {name}, which is not supported {supported}")


def choose_pass(reader: WeightReader, backend: Backend, group: RankGroup) -> QuantizingPass | None:
    checkpoint, options = reader.checkpoint, backend.options
    if checkpoint.quantization and options.fp8:
        raise OptionError(
            f"{checkpoint.folder} is quantised with {checkpoint.quantization.upper()} already; unset QUANT_CONFIG"
        )
    if checkpoint.quantization:
        return PackedPass(reader, backend)
    if options.fp8:
        check_lists(options.fp8, checkpoint.config)
    return Fp8Pass(reader, backend, group, options.quantizes) if options.quantizes else None
