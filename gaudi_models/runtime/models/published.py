"""From weights by their usual names to the layout of a family's published checkpoints."""

import re
from collections import defaultdict

import torch
from torch import Tensor

from gaudi_models.runtime.models.config import ModelConfig

_OF_ONE_EXPERT = re.compile(r"(.*\.experts)\.\d+\.(gate|up|down)_proj\.(weight|bias)")


def as_published(config: ModelConfig, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """`weights` have a name for each expert's tensors, in the order of the experts."""
    weights = _stacked(weights) if config.moe and config.moe.clamp else weights
    return {config.own_name(name): weight for name, weight in weights.items()}


def _stacked(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Clamped experts are stored as [experts, in, out], with the gate's and the other outputs in turn."""
    result, stacks = {}, defaultdict[str, dict[str, list[Tensor]]](lambda: defaultdict(list))
    for name, weight in weights.items():
        if match := _OF_ONE_EXPERT.fullmatch(name):
            stack = ("down_proj" if match[2] == "down" else "gate_up_proj") + ("_bias" if match[3] == "bias" else "")
            stacks[f"{match[1]}.{stack}"][match[2]].append(weight.t())
        else:
            result[name] = weight
    for name, parts in stacks.items():
        result[name] = torch.stack([torch.stack(parts[each]) for each in sorted(parts)], -1).flatten(-2)
    return result
