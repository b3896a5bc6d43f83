"""The static KV cache: allocated once, written by index."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gaudi_models.errors import OptionError
from gaudi_models.runtime.backends.attention import Visibility
from gaudi_models.runtime.backends.base import Backend
from gaudi_models.runtime.backends.fp8 import FP8

_SURELY_FITS = 2**30  # bytes


@dataclass(frozen=True)
class LayerCache:
    tensors: tuple[Tensor, ...]  # [B, heads, capacity, width] each: the keys and the values, or a latent

    def write(self, slots: Tensor, *states: Tensor) -> None:
        for kept, new in zip(self.tensors, states, strict=True):
            if kept.dtype == FP8 and kept.device.type != "hpu":  # torch has no index_copy_ for it
                kept[:, :, slots] = new
            else:
                kept.index_copy_(2, slots, new)

    def read(self, visibility: Visibility) -> list[Tensor]:
        if visibility.gathered:
            return [each.index_select(2, visibility.span) for each in self.tensors]
        return [each[:, :, : visibility.span.shape[0]] for each in self.tensors]


class KVCache:
    def __init__(
        self,
        dtypes: Sequence[torch.dtype],
        shapes: Sequence[tuple[int, int]],
        batch_size: int,
        capacity: int,
        backend: Backend,
    ) -> None:
        """Each layer has a dtype. `shapes` are the heads and the width of each of a layer's tensors."""
        self.batch_size, self.capacity = batch_size, capacity
        of_a_token = sum(heads * width for heads, width in shapes) * sum(each.itemsize for each in dtypes)
        size = batch_size * capacity * of_a_token
        if size > _SURELY_FITS and size > (total := backend.memory().total):  # a CPU would promise it, and be killed
            raise OptionError(
                f"a KV cache of {self.batch_size:,} rows and {self.capacity:,} tokens needs {size / 2**30:,.0f} GB, "
                f"and the device has {total / 2**30:.0f}: lower --batch_size, --max_input_tokens or --max_new_tokens"
            )

        def allocate(dtype: torch.dtype, heads: int, width: int) -> Tensor:
            tensor = torch.empty(batch_size, heads, capacity, width, dtype=dtype, device=backend.device)
            if backend.compiler:
                backend.compiler.mark_length(tensor, 2)
            return tensor

        self._backend = backend
        self.layers = [LayerCache(tuple(allocate(dtype, *shape) for shape in shapes)) for dtype in dtypes]
        backend.flush()
        self.clear()  # as a later request will, so that a device that compiles has met this step too

    def tensors(self) -> Iterator[Tensor]:
        return (tensor for layer in self.layers for tensor in layer.tensors)

    def clear(self) -> None:
        """Masking is not enough: a stale NaN times a weight of zero is still NaN."""
        self.fill(0.0)

    def fill(self, value: float) -> None:
        for tensor in self.tensors():
            tensor.fill_(value)
        self._backend.flush()

    def reorder(self, rows: Tensor) -> None:
        """Row i goes on from what was row `rows[i]`. In place, since graphs hold the cache's address."""
        for tensor in self.tensors():
            tensor.copy_(tensor.index_select(0, rows))
        self._backend.flush()

    def copy_from(self, smaller: "KVCache") -> None:
        slots = torch.arange(smaller.capacity, device=self._backend.device)
        for layer, source in zip(self.layers, smaller.layers, strict=True):
            layer.write(slots, *source.tensors)
        self._backend.flush()

    def replace_row(self, row: Tensor, slots: Tensor, single: "KVCache") -> None:
        """These slots [S] of this row [1] get all that a cache of one row holds."""
        for kept, new in zip(self.tensors(), single.tensors(), strict=True):
            kept[row, :, slots] = new[0].transpose(0, 1)
        self._backend.flush()
