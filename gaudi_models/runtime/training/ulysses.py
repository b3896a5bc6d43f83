"""Sequence parallelism. Each rank runs a stretch of the tokens, and attention trades that for some of the heads."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed
import torch.nn.functional as F
from torch import Tensor

from gaudi_models.runtime.backends.attention import Scoring, Visibility, repeat_heads
from gaudi_models.runtime.backends.base import Backend
from gaudi_models.runtime.layers.attention_core import AttentionCore


@dataclass(frozen=True)
class SequenceRanks:
    rank: int = 0
    size: int = 1
    group: Any = None

    @classmethod
    def of(cls, group: Any) -> "SequenceRanks":
        group = group or torch.distributed.group.WORLD
        return cls(group.rank(), group.size(), group)

    def share(self, length: int) -> tuple[slice, int]:
        """This rank's stretch, and how much filler after the last token makes all stretches equal."""
        each = -(-length // self.size)
        return slice(self.rank * each, (self.rank + 1) * each), each * self.size - length

    def own(self, x: Tensor, filler: float = 0) -> Tensor:
        """Of [B, T, ...]."""
        mine, more = self.share(x.shape[1])
        return x if self.size == 1 else F.pad(x, (0, 0) * (x.dim() - 2) + (0, more), value=filler)[:, mine]

    def sum(self, x: Tensor) -> Tensor:
        return x if self.size == 1 else _Sum.apply(x, self)


class _Sum(torch.autograd.Function):
    """Of something that all ranks then use alike. The mean of their gradients is the whole one, as ZeRO wants."""

    @staticmethod
    def forward(context: Any, x: Tensor, ranks: SequenceRanks) -> Tensor:
        context.size, total = ranks.size, x.clone()
        torch.distributed.all_reduce(total, group=ranks.group)
        return total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * context.size, None


class UlyssesCore(AttentionCore):
    """Its visibility is of the whole sequence."""

    def __init__(self, ranks: SequenceRanks) -> None:
        from deepspeed.sequence.layer import DistributedAttention

        super().__init__()
        self._size, self._rank = ranks.size, ranks.rank
        # Heads on axis 2, where Habana's fork takes them to be.
        self.exchange = DistributedAttention(self._attend_here, ranks.group, scatter_idx=2, gather_idx=1)

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, visibility: Visibility, scoring: Scoring, backend: Backend
    ) -> Tensor:
        heads, states = q.shape[1], [q, k, v]
        if k.shape[1] % self._size:  # each query head gets its own key, and empty heads make up the number
            states = [F.pad(repeat_heads(each, heads), (0, 0, 0, 0, 0, -heads % self._size)) for each in states]
        if scoring.sinks is not None:
            sinks = F.pad(scoring.sinks, (0, states[0].shape[1] - heads))
            scoring = scoring._replace(sinks=sinks.chunk(self._size)[self._rank])
        by_token, batch_axis = (each.transpose(1, 2).contiguous() for each in states), 0
        out = self.exchange(*by_token, batch_axis, visibility=visibility, scoring=scoring, backend=backend)
        return out.transpose(1, 2)[:, :heads]

    def _attend_here(self, q: Tensor, k: Tensor, v: Tensor, **rest: Any) -> Tensor:
        out = super().forward(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), **rest)
        return out.transpose(1, 2).contiguous()
