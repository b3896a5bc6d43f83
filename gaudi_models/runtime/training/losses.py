"""The losses. Labels and masks are of the whole batch, and logits of this rank's stretch of it."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from gaudi_models.runtime.models.config import MoeConfig
from gaudi_models.runtime.training.ulysses import SequenceRanks

IGNORED = -100


def next_token_loss(logits: Tensor, labels: Tensor, ranks: SequenceRanks, count: int | Tensor | None = None) -> Tensor:
    """The mean over all labelled tokens, however unevenly the ranks hold them, or their sum over `count`."""
    targets = F.pad(labels[:, 1:], (0, 1), value=IGNORED)
    total = F.cross_entropy(logits.flatten(0, 1), ranks.own(targets, IGNORED).flatten().long(), reduction="sum")
    return ranks.sum(total) / ((targets != IGNORED).sum() if count is None else count)


def balance_loss(router_logits: Sequence[Tensor], real: Tensor, moe: MoeConfig, ranks: SequenceRanks) -> Tensor:
    """The Switch Transformer's, over all layers at once as in transformers. `real` [B, T] leaves padding out."""
    shares = torch.stack(list(router_logits)).softmax(-1)  # [layers, N, E]
    chosen = torch.zeros_like(shares).scatter(2, shares.topk(moe.experts_per_token).indices, 1.0)
    counted = ranks.own(real.float()).reshape(-1, 1)
    means = ranks.sum((torch.stack([shares, chosen]) * counted).sum((1, 2))) / (len(shares) * real.sum())
    return moe.num_experts * (means[0] * means[1]).sum()
