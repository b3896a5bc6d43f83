"""Rotary angles, computed from the positions at each step: there is no table to outgrow."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from gaudi_models.runtime.models.config import RopeConfig


class Rotary(nn.Module):
    frequencies: Tensor
    exponents: Tensor

    def __init__(self, config: RopeConfig) -> None:
        super().__init__()
        self.config = config
        exponents = torch.arange(0, config.width, 2).float() / config.width
        self.register_buffer("exponents", exponents, persistent=False)
        self.register_buffer("frequencies", _scaled(1.0 / config.theta**exponents, config), persistent=False)

    def forward(self, positions: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Positions [B, T] and each row's length so far [B] give fp32 cos and sin, [B, 1, T, D].

        Where the angles depend on the length, each row goes by its own and not by its neighbours' in the batch.
        """
        frequencies = self._stretched(lengths) if self.config.kind == "dynamic" else self.frequencies
        if self.config.kind == "longrope":
            is_long = (lengths > self.config.trained_positions)[:, None, None]
            frequencies = torch.where(is_long, frequencies[1], frequencies[0])
        angles = positions[..., None].float() * frequencies
        angles = torch.cat((angles, angles), dim=-1)[:, None]
        factor = self.config.attention_factor
        return (angles.cos(), angles.sin()) if factor == 1 else (angles.cos() * factor, angles.sin() * factor)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Rotary":
        """Follows the model to another device, and stays in fp32."""
        for name, buffer in self.named_buffers():
            setattr(self, name, buffer.to(fn(buffer).device))
        return self

    def _stretched(self, lengths: Tensor) -> Tensor:
        """Dynamic NTK."""
        config = self.config
        excess = (lengths.float() / config.trained_positions).clamp(min=1) - 1
        theta = config.theta * (config.factor * excess + 1) ** (config.width / (config.width - 2))
        return 1.0 / theta[:, None, None] ** self.exponents


def _scaled(frequencies: Tensor, config: RopeConfig) -> Tensor:
    """Each scaling slows some pairs by `factor`, keeps others, and blends those in between."""
    if config.kind == "longrope":
        return frequencies / torch.tensor([config.short_factors, config.long_factors])
    if config.kind == "linear":
        kept = torch.zeros_like(frequencies)
    elif config.kind == "llama3":
        turns = frequencies * config.trained_positions / (2 * math.pi)
        # With no room between the two factors, the blend is a step.
        kept = (turns - config.low_freq_factor) / max(config.high_freq_factor - config.low_freq_factor, 1e-20)
    elif config.kind == "yarn":
        kept = 1 - _yarn_ramp(len(frequencies), config)
    else:
        return frequencies
    return torch.lerp(frequencies / config.factor, frequencies, kept.clamp(0, 1))


def _yarn_ramp(pairs: int, config: RopeConfig) -> Tensor:
    def pair_making(turns: float) -> float:
        return pairs * math.log(config.trained_positions / (2 * math.pi * turns), config.theta)

    first, last = pair_making(config.beta_fast), pair_making(config.beta_slow)
    if config.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    return (torch.arange(pairs) - first) / ((last - first) or 0.001)
