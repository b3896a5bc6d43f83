"""Layers with one weight each."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gaudi_models.runtime.backends.base import Backend
from gaudi_models.runtime.models.config import ModelConfig

# Turns one rank's part of a result into the whole. The shard plan replaces `whole_already`.
Combine = Callable[[Tensor], Tensor]
# Starts to do so, and returns a function that waits for the result.
StartCombining = Callable[[Tensor], Callable[[], Tensor]]


def whole_already(x: Tensor) -> Tensor:
    return x


def nothing_to_wait_for(x: Tensor) -> Callable[[], Tensor]:
    return lambda: x


def unloaded(*shape: int) -> nn.Parameter:
    """A shape without memory, until the loader brings this rank's share."""
    return nn.Parameter(torch.empty(shape, device="meta"), requires_grad=False)


class Linear(nn.Module):
    stays_plain = False

    def __init__(self, inputs: int, outputs: int, bias: bool = False) -> None:
        super().__init__()
        self.weight = unloaded(outputs, inputs)
        self.bias = unloaded(outputs) if bias else None

    @classmethod
    def of(cls, weight: Tensor, bias: Tensor | None) -> "Linear":
        linear = cls(weight.shape[1], len(weight))
        linear.weight, linear.bias = nn.Parameter(weight, False), None if bias is None else nn.Parameter(bias, False)
        return linear

    @property
    def outputs(self) -> int:
        return len(self.weight)

    def forward(self, x: Tensor, backend: Backend) -> Tensor:
        return backend.linear(x, self.weight, self.bias)


class PlainLinear(Linear):
    """It is never quantised, and is unpacked if it is stored so. It is small, and routes or is read as a matrix."""

    stays_plain = True


class RMSNorm(nn.Module):
    def __init__(self, config: ModelConfig, width: int = 0) -> None:
        super().__init__()
        self.weight = unloaded(width or config.hidden_size)
        self.eps, self.offset = config.norm_eps, config.norm_offset

    def forward(self, x: Tensor, backend: Backend) -> Tensor:
        return backend.rms_norm(x, self.weight, self.eps, self.offset)


class Embedding(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.weight = unloaded(config.vocab_size, config.hidden_size)
        self.scale, self.pad_token_id = config.embedding_scale, config.pad_token_id
        self.first_token: int | None = None  # set when this rank holds only a range of the vocabulary
        self.combine: Combine = whole_already

    def forward(self, tokens: Tensor) -> Tensor:
        if self.first_token is None:
            x = F.embedding(tokens, self.weight, self.pad_token_id)
        else:
            wanted = tokens - self.first_token
            held = wanted.clamp(0, self.weight.shape[0] - 1)
            x = self.combine(F.embedding(held, self.weight) * (held == wanted)[..., None])
        return x if self.scale == 1 else x * self.scale
