"""Those of torch's own ops that differ between the card and the CPU.

Most take more there, and vllm-gaudi relies on that.
No source says what a negative index reads, so only guests may pass one.
"""

import os
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gaudi_models.devices.mode import GELU_VARIABLE
from gaudi_models.runtime.emulator.card import CARD
from gaudi_models.runtime.emulator.quantized import FP8


def _from_the_end(index: Tensor, length: int) -> Tensor:
    if CARD.only_compiles:  # Nothing is read then, so any index will do.
        return index.long().remainder(length)
    return torch.where(index < 0, index + length, index).long() if CARD.guest else index


def embedding(input: Tensor, weight: Tensor, *rest: Any, **more: Any) -> Tensor:
    """Warm-up counts its tokens up from 0, and so past a small vocabulary."""
    return F.embedding(input.long().remainder(len(weight)), weight, *rest, **more)


def index_select(input: Tensor, dim: int, index: Tensor) -> Tensor:
    return torch.index_select(input, dim, _from_the_end(index, input.shape[dim]))


def index_reduce_(target: Tensor, dim: int, index: Tensor, *rest: Any, **more: Any) -> Tensor:
    return target.index_reduce_(dim, _from_the_end(index, target.shape[dim]), *rest, **more)


def index_copy_(target: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """The CPU has none for FP8."""
    to, values = (each.view(torch.uint8) if target.dtype == FP8 else each for each in (target, source))
    to.index_copy_(dim, _from_the_end(index, target.shape[dim]), values)
    return target


def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """A class that is out of range gives a row of zeros."""
    classes = int(tensor.max()) + 1 if num_classes < 0 else num_classes
    return (tensor[..., None] == torch.arange(classes)).long()


def matmul(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """An fp32 `out` gets the sums of 16-bit factors before they are rounded."""
    if out is not None and out.dtype == torch.float32:
        return out.copy_(input.float() @ other.float())
    return torch.matmul(input, other, out=out)


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    is_forced = os.environ.get(GELU_VARIABLE, "1").lower() not in ("0", "false")
    return F.gelu(input, approximate="tanh" if is_forced else approximate)


OF_THE_CARD: dict[str, Callable[..., Tensor]] = {
    each.__name__: each for each in (embedding, index_select, index_reduce_, index_copy_, one_hot, matmul, gelu)
}
