"""Stacking Llama 4's experts again. Quantisers split them into linears, which transformers' plain model lacks."""

import re
from collections import defaultdict
from functools import partial

import torch

from gaudi_models.errors import CheckpointError
from gaudi_models.suite.reference.formats.encoded import Encoded

_SPLIT = re.compile(r"(.*\.feed_forward\.experts)\.(\d+)\.(gate|up|down)_proj\.weight")
_STACKS = {"gate_up_proj": ("gate", "up"), "down_proj": ("down",)}


def stacked_for_llama4(weights: list[Encoded]) -> list[Encoded]:
    layers: dict[str, dict[tuple[int, str], Encoded]] = defaultdict(dict)
    result = []
    for weight in weights:
        if match := _SPLIT.fullmatch(weight.name):
            layers[match[1]][int(match[2]), match[3]] = weight
        else:
            result.append(weight)
    for layer, split in layers.items():
        if len(split) != 3 * (count := 1 + max(split)[0]):
            raise CheckpointError(f"{layer} has {len(split)} weights, and its {count} experts need three each")
        for stack, projections in _STACKS.items():
            experts = [[split[expert, each] for each in projections] for expert in range(count)]
            parts = tuple(part for expert in experts for each in expert for part in each.parts)
            size = max(each.size for each in split.values()) * count * len(projections)
            result.append(Encoded(f"{layer}.{stack}", parts, size, partial(_stacked, experts)))
    return result


def _stacked(experts: list[list[Encoded]]) -> torch.Tensor:
    """Returns [experts, in, out]."""
    return torch.stack([torch.cat([each.decode().float() for each in expert]).T for expert in experts])
