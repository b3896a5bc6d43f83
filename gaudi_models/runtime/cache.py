"""The static KV cache: allocated once, written by index."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gaudi_models.errors import OptionError
from gaudi_models.runtime.backends.base import Backend
from gaudi_models.runtime.backends.fp8 import FP8

_SURELY_FITS = 2**30  # bytes


@dataclass(frozen=True)
class LayerCache:
    keys: Tensor  # [B, Hkv, capacity, D]
    values: Tensor

    def write(self, slots: Tensor, keys: Tensor, values: Tensor) -> None:
        for kept, new in ((self.keys, keys), (self.values, values)):
            if kept.dtype == FP8 and kept.device.type != "hpu":  # torch has no index_copy_ for it
                kept[:, :, slots] = new
            else:
                kept.index_copy_(2, slots, new)

    def read(self, span: int) -> tuple[Tensor, Tensor]:
        return self.keys[:, :, :span], self.values[:, :, :span]

    def gather(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        return self.keys.index_select(2, slots), self.values.index_select(2, slots)


class KVCache:
    def __init__(self, dtypes: Sequence[torch.dtype], shape: tuple[int, int, int, int], backend: Backend) -> None:
        """One dtype for each layer."""
        self.batch_size, _, self.capacity, _ = shape

        size = 2 * math.prod(shape) * sum(dtype.itemsize for dtype in dtypes)
        if size > _SURELY_FITS and size > (total := backend.memory().total):  # a CPU would promise it, and be killed
            raise OptionError(
                f"a KV cache of {self.batch_size:,} rows and {self.capacity:,} tokens needs {size / 2**30:,.0f} GB, "
                f"and the device has {total / 2**30:.0f}: lower --batch_size, --max_input_tokens or --max_new_tokens"
            )

        def allocate(dtype: torch.dtype) -> Tensor:
            tensor = torch.empty(shape, dtype=dtype, device=backend.device)
            if backend.compiler:
                backend.compiler.mark_length(tensor, 2)
            return tensor

        self._backend = backend
        self.layers = [LayerCache(allocate(dtype), allocate(dtype)) for dtype in dtypes]
        backend.flush()
        self.clear()  # as a later request will, so that a device that compiles has met this step too

    def clear(self) -> None:
        """Masking is not enough: a stale NaN times a weight of zero is still NaN."""
        self.fill(0.0)

    def fill(self, value: float) -> None:
        for layer in self.layers:
            layer.keys.fill_(value)
            layer.values.fill_(value)
        self._backend.flush()

    def reorder(self, rows: Tensor) -> None:
        """Row i goes on from what was row `rows[i]`. In place, since graphs hold the cache's address."""
        for layer in self.layers:
            layer.keys.copy_(layer.keys.index_select(0, rows))
            layer.values.copy_(layer.values.index_select(0, rows))
        self._backend.flush()

    def copy_from(self, smaller: "KVCache") -> None:
        slots = torch.arange(smaller.capacity, device=self.layers[0].keys.device)
        for layer, source in zip(self.layers, smaller.layers, strict=True):
            layer.write(slots, source.keys, source.values)
        self._backend.flush()
