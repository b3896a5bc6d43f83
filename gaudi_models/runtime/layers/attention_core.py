"""From rotated queries, keys and values to attention's output: the part that FP8 replaces."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from gaudi_models.runtime.backends.attention import Scoring, Visibility, mask_of
from gaudi_models.runtime.backends.base import Backend

_MOST_QUERIES, _FEWEST_QUERIES = 1024, 16  # in a tile


class AttentionCore(nn.Module):
    cache_dtype: torch.dtype | None = None  # None: the model's
    stays_plain = False  # FP8 leaves it as it is.

    def to_stored(self, k: Tensor, v: Tensor, backend: Backend) -> tuple[Tensor, Tensor]:
        """New keys and values, as the cache holds them and as `forward` takes them."""
        return k, v

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, visibility: Visibility, scoring: Scoring, backend: Backend
    ) -> Tensor:
        if not visibility.tiled:
            return self.attend(q, k, v, visibility, scoring, backend)
        parts = []
        for queries, keys, tile in tiles(visibility, q.shape[0] * q.shape[1], backend.scores_at_once):
            parts.append(self.attend(q[:, :, queries], k[:, :, keys], v[:, :, keys], tile, scoring, backend))
            backend.flush()  # or a lazy device would plan memory for all tiles at once
        return torch.cat(parts[::-1], 2)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, visibility: Visibility, scoring: Scoring, backend: Backend
    ) -> Tensor:
        return backend.attend(q, k, v, visibility, scoring)


def tiles(visibility: Visibility, heads: int, scores_at_once: int) -> Iterator[tuple[slice, slice, Visibility]]:
    """Runs of a prefill's queries, each with the keys that it can reach. `heads` counts those of all rows.

    The last comes first, so that each tile fits in the memory that the one before it has left.
    """
    slots, padding, window = visibility.span, visibility.padding, visibility.window
    length = len(slots)
    reach = min(length, window + _MOST_QUERIES) if window else length
    size = _MOST_QUERIES
    while size > _FEWEST_QUERIES and heads * size * reach > scores_at_once:
        size //= 2
    for start in reversed(range(0, length, size)):
        queries, keys = slice(start, start + size), slice(max(0, start - window + 1) if window else 0, start + size)
        yield queries, keys, Visibility(slots[keys], padding, mask_of(slots[queries], slots[keys], padding, window))
