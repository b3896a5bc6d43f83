"""The measurements that Intel Neural Compressor saves as JSON, under our names for the points that FP8 rounds."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from gaudi_models.base.files import read_json
from gaudi_models.base.records import first_problem
from gaudi_models.errors import GaudiModelsError
from gaudi_models.inputs.checkpoint import Checkpoint

_Sizes = list[list[float]]
_ROUNDING = 2**-7  # It measures in bf16.
# By the end of a module's path, the point that each of its inputs is. Engines scale the queries before matmul_qk.
_OF_ATTENTION = {
    "fused_scaled_dot_product_attention": ("queries", "keys", "values"),
    "matmul_qk": ("", "keys"),
    "matmul_av": ("", "values"),
    "k_cache": ("keys",),
    "v_cache": ("values",),
}
# The linears that vLLM fuses, and those that Mixtral spells in its own way.
_LINEARS = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "w1": ("gate_proj",),
    "w2": ("down_proj",),
    "w3": ("up_proj",),
}


class _Node(BaseModel):
    inputs: list[_Sizes] = []
    outputs: list[_Sizes] = []
    params: dict[str, _Sizes] = {}


class _File(BaseModel):
    Mode: Literal["DynamicRange"]
    Nodes: dict[str, _Node]


def measurement_files(prefix: str) -> list[Path]:
    """Returns one file for each rank that measured. Its files of scales have the method's name, and are not these."""
    start, by_ranks = Path(f"{prefix}_hooks_maxabs").expanduser(), defaultdict(list)
    for path in sorted(start.parent.glob("*.json")):
        if found := re.fullmatch(rf"{re.escape(start.name)}(?:_\d+_(\d+))?\.json", path.name):
            by_ranks[int(found[1] or 1)].append(path)
    if len(by_ranks) > 1:
        counts = " and of ".join(map(str, sorted(by_ranks)))
        raise GaudiModelsError(f"{start}* holds measurements of {counts} ranks; leave one set under that prefix")
    for ranks, paths in by_ranks.items():
        if len(paths) != ranks:
            raise GaudiModelsError(f"{start}* has {len(paths)} files for {ranks} ranks, and needs one for each")
    return next(iter(by_ranks.values()), [])


def read_maxabs(paths: list[Path], checkpoint: Checkpoint) -> dict[str, float]:
    """Returns each point's largest size over the ranks."""
    maxabs: dict[str, float] = defaultdict(float)
    weights: dict[str, float] = defaultdict(float)
    for path in paths:
        try:
            nodes = _File.model_validate(read_json(path)).Nodes
        except ValidationError as error:
            raise GaudiModelsError(f"{path}: {first_problem(error)}") from error
        for name, node in nodes.items():
            for point, sizes in _points(name, node):
                maxabs[point] = _largest([[maxabs[point]], *sizes])
            if name.endswith(".o_proj") and "weight" in node.params:  # No engine fuses it with another.
                weights[f"{name}.weight"] = _largest([[weights[f"{name}.weight"]], *node.params["weight"]])
    _require_same_weights(paths[0], weights, checkpoint)
    return dict(maxabs)


def _points(name: str, node: _Node) -> Iterator[tuple[str, _Sizes]]:
    parent, _, last = name.replace(".block_sparse_moe.", ".mlp.").rpartition(".")
    if last in _OF_ATTENTION:
        module = parent.removesuffix(".attn.impl")  # as vLLM nests it
        pairs = zip(_OF_ATTENTION[last], node.inputs, strict=False)
        yield from ((f"{module}.{point}", sizes) for point, sizes in pairs if point)
    elif last == "moe_op":  # Its outputs after the first are what each expert's last projection gets.
        yield from ((f"{parent}.{each}", sizes) for each in _LINEARS["gate_up_proj"] for sizes in node.inputs)
        yield from ((f"{parent}.down_proj", sizes) for sizes in node.outputs[1:])
    elif "weight" in node.params and node.inputs:
        shared = re.sub(r"\.experts\.\d+$", ".experts", parent)  # All experts of a layer share their points.
        yield from ((f"{shared}.{each}".lstrip("."), node.inputs[0]) for each in _LINEARS.get(last, [last]))


def _largest(sizes: _Sizes) -> float:
    """NaN stays, so that it is refused."""
    values = [size for row in sizes for size in row]
    return math.nan if any(map(math.isnan, values)) else max(values)


def _require_same_weights(path: Path, weights: dict[str, float], checkpoint: Checkpoint) -> None:
    """The files name no model, but they hold the largest value of each weight. The first and the last are compared."""
    for name in dict.fromkeys([*weights][:1] + [*weights][-1:]):
        own = checkpoint.read(name).abs().max().item() if name in checkpoint.tensor_files else 0.0
        if not math.isclose(own, weights[name], rel_tol=_ROUNDING):
            raise GaudiModelsError(
                f"{path} was measured on another model, whose {name} reaches {weights[name]:.4g} and not {own:.4g}"
            )
