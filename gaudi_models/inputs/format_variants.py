"""The variants of each quantised format that neither our models nor the reference decode."""

import json
import re
from typing import TYPE_CHECKING

from gaudi_models.errors import CheckpointError, LackingError
from gaudi_models.inputs.quantization import declarations, schemes
from gaudi_models.inputs.settings import Settings

if TYPE_CHECKING:
    from gaudi_models.inputs.checkpoint import Checkpoint

_COMPRESSED = ("float-quantized", "int-quantized", "naive-quantized", "pack-quantized", "mixed-precision", "dense")
_MODELOPT_ALGORITHMS = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO")
_ROTATES_AT_RUN_TIME = re.compile(r'"location": "(?!weight_)')


def refuse_other_variants(checkpoint: "Checkpoint") -> None:
    method, declared = checkpoint.quantization, declarations(checkpoint)
    if method == "compressed-tensors":
        if not declared:
            raise CheckpointError(f"{checkpoint.folder} holds compressed-tensors' weights, and no quantization_config")
        _of_compressed_tensors(declared[0])
    for each in declared:
        if method == "modelopt":
            each.choice("quant_algo", _MODELOPT_ALGORITHMS, "FP8")  # With none, only the cache is quantised.
        for key in ("version", "format", "checkpoint_format") if method == "awq" else ():
            if str(each.values.get(key) or "gemm").lower() not in ("gemm", "awq"):
                raise each.lacking(key, "is not supported (supported: gemm)")
        for key in filter(each.values.get, ("rotation_config", "spinquant_config")):  # auto-round's
            raise each.lacking(key, "rotates activations, which is not supported")


def _of_compressed_tensors(declared: Settings) -> None:
    declared.choice("format", _COMPRESSED, "dense")
    sparsity = Settings(declared.values.get("sparsity_config") or {}, f"{declared.source}, sparsity_config")
    sparsity.choice("format", ["dense"], "dense")
    if _ROTATES_AT_RUN_TIME.search(json.dumps(declared.values.get("transform_config"))):
        raise LackingError(f"{declared.source}: transform_config rotates activations, which is not supported")
    if outputs := next(filter(None, schemes(declared, "output_activations")), None):
        raise LackingError(f"{outputs.source}: rounded outputs are not supported")
    for scheme in filter(None, schemes(declared, "weights")):
        widths = (2, 4, 8) if scheme.choice("type", ["int", "float"], "int") == "int" else (8,)
        if scheme.integer("num_bits", 8) not in widths:
            raise scheme.lacking("num_bits", "is not supported (supported: integers of 2, 4 or 8 bits, and FP8)")
