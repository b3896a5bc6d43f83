"""The static KV cache: allocated once, written by index."""

from dataclasses import dataclass

import torch
from torch import Tensor

from gaudi_models.backends.base import Backend


@dataclass(frozen=True)
class LayerCache:
    keys: Tensor  # [B, Hkv, capacity, D]
    values: Tensor

    def write(self, slots: Tensor, keys: Tensor, values: Tensor) -> None:
        self.keys.index_copy_(2, slots, keys)
        self.values.index_copy_(2, slots, values)

    def read(self, span: int) -> tuple[Tensor, Tensor]:
        return self.keys[:, :, :span], self.values[:, :, :span]


class KVCache:
    def __init__(self, num_layers: int, shape: tuple[int, int, int, int], backend: Backend) -> None:
        self.batch_size, _, self.capacity, _ = shape

        def allocate() -> Tensor:
            tensor = torch.empty(shape, dtype=backend.dtype, device=backend.device)
            if backend.compiler:
                backend.compiler.mark_length(tensor, 2)
            return tensor

        self._backend = backend
        self.layers = [LayerCache(allocate(), allocate()) for _ in range(num_layers)]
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

    def copy_from(self, smaller: "KVCache") -> None:
        slots = torch.arange(smaller.capacity, device=self.layers[0].keys.device)
        for layer, source in zip(self.layers, smaller.layers, strict=True):
            layer.write(slots, source.keys, source.values)
        self._backend.flush()
