"""Gaudi 3's kernels for paged attention. They are closed, so each does what vllm-gaudi does where it lacks them."""

import torch
from torch import Tensor

from gaudi_models.runtime.emulator.card import require


def block_softmax(scores: Tensor, bias: Tensor, groups: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the powers [blocks, ..., keys], and each block's maximum and sum."""
    require("block_softmax", (scores.dim() == 5, "the scores must be 5-D"))
    scores = scores + bias
    largest = scores.amax(-1, keepdim=True)
    powers = (scores - largest).exp()
    return powers, largest, powers.sum(-1, keepdim=True)


def block_softmax_adjustment(largest: Tensor, sums: Tensor, groups: Tensor, batch: int, shape: list[int]) -> Tensor:
    """Returns what each block's result is multiplied by, before those of one row are added. Padding has the row -1."""
    require("block_softmax_adjustment", (largest.shape == sums.shape, "the maxima and the sums must have one shape"))
    peaks, rows = largest.float().flatten(1), groups.long().remainder(batch + 1)  # [blocks, heads], [blocks]
    by_row = torch.full((batch + 1, peaks.shape[1]), -torch.inf)
    shares = (peaks - by_row.scatter_reduce(0, rows[:, None].expand_as(peaks), peaks, "amax")[rows]).exp()
    totals = torch.zeros_like(by_row).index_add(0, rows, shares * sums.float().flatten(1))[rows]
    return (shares / totals).masked_fill(groups[:, None] < 0, 0).to(largest.dtype).view(shape)
