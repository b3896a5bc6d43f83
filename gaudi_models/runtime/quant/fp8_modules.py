"""The modules that compute in FP8."""

from torch import Tensor, nn

from gaudi_models.runtime.backends.attention import Scoring, Visibility
from gaudi_models.runtime.backends.base import Backend
from gaudi_models.runtime.backends.fp8 import FP8, Scaled
from gaudi_models.runtime.layers.attention_core import AttentionCore


class Quantizer(nn.Module):
    """One point at which an activation is rounded."""

    scale: Tensor

    def __init__(self, point: str, scale: Tensor) -> None:
        super().__init__()
        self.point = point
        self.register_buffer("scale", scale)

    def forward(self, x: Tensor, backend: Backend) -> Scaled:
        return Scaled(backend.to_fp8(x, self.scale), self.scale)


class Fp8Linear(nn.Module):
    weight: Tensor
    weight_scale: Tensor
    bias: Tensor | None

    def __init__(self, stored_name: str, weight: Scaled, bias: Tensor | None, quantizer: Quantizer) -> None:
        super().__init__()
        self.stored_name, self.input, self.outputs = stored_name, quantizer, len(weight.values)
        self.register_buffer("weight", weight.values)
        self.register_buffer("weight_scale", weight.scale)
        self.register_buffer("bias", bias)

    def forward(self, x: Tensor, backend: Backend) -> Tensor:
        return backend.fp8_linear(self.input(x, backend), Scaled(self.weight, self.weight_scale), self.bias)


class _Fp8Core(AttentionCore):
    def __init__(self, keys: Quantizer, values: Quantizer) -> None:
        super().__init__()
        self.keys, self.values = keys, values

    def to_stored(self, k: Tensor, v: Tensor, backend: Backend) -> tuple[Tensor, Tensor]:
        return self._rounded(k, v, backend) if self.cache_dtype else (k, v)

    def _rounded(self, k: Tensor, v: Tensor, backend: Backend) -> tuple[Tensor, Tensor]:
        return self.keys(k, backend).values, self.values(v, backend).values


class Fp8CacheCore(_Fp8Core):
    """Keys and values are kept in FP8, and attention runs in the model's dtype.

    A prefill attends to rounded keys too, so that a token's result does not depend on the step that runs it.
    """

    cache_dtype = FP8

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, visibility: Visibility, scoring: Scoring, backend: Backend
    ) -> Tensor:
        k, v = backend.from_fp8(Scaled(k, self.keys.scale)), backend.from_fp8(Scaled(v, self.values.scale))
        return super().forward(q, k, v, visibility, scoring, backend)


class Fp8MatmulCore(_Fp8Core):
    """Attention takes its queries, keys and values in FP8."""

    def __init__(self, queries: Quantizer, keys: Quantizer, values: Quantizer, cached: bool) -> None:
        super().__init__(keys, values)
        self.queries = queries
        self.cache_dtype = FP8 if cached else None

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, visibility: Visibility, scoring: Scoring, backend: Backend
    ) -> Tensor:
        k, v = (k, v) if self.cache_dtype else self._rounded(k, v, backend)
        return super().forward(self.queries(q, backend).values, k, v, visibility, scoring, backend)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, visibility: Visibility, scoring: Scoring, backend: Backend
    ) -> Tensor:
        states = Scaled(q, self.queries.scale), Scaled(k, self.keys.scale), Scaled(v, self.values.scale)
        return backend.attend_fp8(*states, visibility, scoring)
