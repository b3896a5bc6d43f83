"""From the largest size of a tensor to its FP8 scale."""

import torch
from torch import Tensor

from gaudi_models.base.fp8_config import FP8_LIMITS

# The share of the range that the largest value takes; the rest is room for what was not measured.
ACTIVATION_BACKOFF, WEIGHT_BACKOFF = 0.25, 0.5
# The scales that cost a card nothing: exponents from, to, and their step.
_ALIGNED = {"gaudi2": (-8, 4, 4), "gaudi3": (-55, 7, 1)}


def scale_of(maxabs: Tensor, backoff: float, rounding: str, card: str) -> Tensor:
    """`rounding` is one of `ScaleMethod`'s. A tensor of zeros gets 1."""
    if rounding == "unit":
        return torch.ones_like(maxabs, dtype=torch.float32)
    scale = (maxabs.double() / (FP8_LIMITS[card] * backoff)).where(maxabs > 0, 1)
    exponent = scale.log2().ceil()
    if rounding == "hw":
        lowest, highest, step = _ALIGNED[card]
        exponent = ((exponent / step).ceil() * step).clamp(lowest, highest)
    return (scale if rounding == "none" else exponent.exp2()).float()
