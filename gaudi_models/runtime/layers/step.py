"""What a layer needs to know about the step in progress, all of it computed on the device."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from gaudi_models.runtime.backends.attention import LONGEST_UNTILED, Visibility, mask_of
from gaudi_models.runtime.backends.base import Backend
from gaudi_models.runtime.backends.compiler import RegionCompiler


class StepInputs(NamedTuple):
    """int32 tensors. A position passed as a tensor lets one graph serve every step of a bucket."""

    tokens: Tensor  # [B, T], or their embeddings [B, T, H]
    padding: Tensor  # [B], left padding of each row
    last: Tensor  # [1], the slot of the newest real token; a prefill has filler after it


class Branches(NamedTuple):
    """Each row is a tree of texts that share their start. It is laid out depth first. Both are int32 [B, T]."""

    positions: Tensor
    ends: Tensor  # the slot after each token's last descendant

    def visibility(self, slots: Tensor, padding: Tensor, window: int | None) -> Visibility:
        """A token sees itself and its ancestors."""
        seen = (slots <= slots[:, None]) & (slots[:, None] < self.ends[:, None])
        if window is not None:
            seen &= self.positions[:, :, None] - window < self.positions[:, None]
        return Visibility(slots, padding, seen[:, None])


@dataclass(frozen=True)
class Step:
    backend: Backend
    prefill: bool  # attend to this step's own keys, not to the cache
    slots: Tensor  # [T] int64, where this step's keys go
    cos: Tensor  # [B, 1, T, D]
    sin: Tensor
    visibility: Visibility
    batch_parts: int = 1

    def mark_lengths(self, compiler: RegionCompiler) -> None:
        for tensor, dim in ((self.slots, 0), (self.cos, 2), (self.sin, 2), (self.visibility.span, 0)):
            compiler.mark_length(tensor, dim)
        if self.visibility.mask is not None:
            compiler.mark_length(self.visibility.mask, 2)
            compiler.mark_length(self.visibility.mask, 3)


def visible_keys(slots: Tensor, span: int, padding: Tensor, window: int | None, causal_flag: bool) -> Visibility:
    """`causal_flag` is a wish: the flag knows no window, so a window that bites still gets a mask."""
    keys = torch.arange(span, dtype=slots.dtype, device=slots.device)
    if causal_flag and (window is None or span <= window):
        return Visibility(keys, padding, mask=None)
    if len(slots) > LONGEST_UNTILED:
        return Visibility(keys, padding, mask=None, tiled=True, window=window)
    # In a long cache, a decode step reads its window alone.
    if gathered := window is not None and len(slots) == 1 and span > max(window, LONGEST_UNTILED):
        keys = keys[:window] + (slots + 1 - (window or 0)).clamp(min=0)
    return Visibility(keys, padding, mask_of(slots, keys, padding, window), gathered=gathered)
