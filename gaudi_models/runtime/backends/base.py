"""The operations that a device may replace, in plain torch."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gaudi_models.base.fp8_config import FP8_LIMITS
from gaudi_models.base.options import RunOptions
from gaudi_models.errors import DeviceError
from gaudi_models.runtime.backends.attention import (
    Scoring,
    Visibility,
    causal_sdpa,
    eager_attention,
    masked_sdpa,
    masked_softmax,
)
from gaudi_models.runtime.backends.compiler import RegionCompiler
from gaudi_models.runtime.backends.cpu.slabs import SlabWeight
from gaudi_models.runtime.backends.experts import ExpertWeights, dense_experts, gathered_experts, looped_experts
from gaudi_models.runtime.backends.floats import Fp4Weight, Fp8Weight
from gaudi_models.runtime.backends.fp8 import Scaled, rounded
from gaudi_models.runtime.backends.int4 import Int4Weight
from gaudi_models.runtime.backends.packed import Codes, PackedWeight

StepFunction = Callable[..., tuple[Tensor, ...]]
Packed = PackedWeight | Int4Weight | SlabWeight | Fp8Weight | Fp4Weight


@dataclass(frozen=True)
class Memory:
    """Bytes."""

    allocated: int
    peak: int
    total: int


class Backend(ABC):
    device: torch.device
    collective_library: str
    emulated = False  # whether a CPU stands in for the device, so that timings say nothing of it
    records_graphs = False  # whether `record` is how this run honours --use_hpu_graphs
    records_quickly = False  # If so, a shape costs too little to be worth keeping, and a prefill gains nothing.
    stop_check_interval = 8  # steps between looks at the new tokens, since a look stalls the device
    scores_at_once = 2**28  # in one tile of a long prefill
    has_inductor = True
    has_own_memory = False  # The host's figures depend on whatever else the process has done.
    int4_rows = 0  # the most that torch's int4 matmul serves here, in bf16

    def __init__(self, options: RunOptions) -> None:
        self.options = options
        self.dtype: torch.dtype = getattr(torch, options.dtype)
        self.attention_path = options.attention
        self.compiler: RegionCompiler | None = None
        self.recorded_graphs = 0
        self.fp8_card = "gaudi2" if options.fp8 and options.fp8.gaudi2_scales else "gaudi3"  # whose range FP8 has

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return F.linear(x, weight, bias)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
        wide = x.float()
        gain = weight.float() + offset if offset else weight
        return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * gain).to(x.dtype)

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """x is [B, H, T, D]; cos and sin are fp32 [B, 1, T, D]."""
        first, second = x.chunk(2, dim=-1)
        return (x * cos + torch.cat((-second, first), dim=-1) * sin).to(x.dtype)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, visibility: Visibility, scoring: Scoring) -> Tensor:
        if visibility.mask is None:
            return causal_sdpa(q, k, v, visibility, scoring)
        if self.attention_path == "eager" or not scoring.is_fusable:
            return self.attend_plainly(q, k, v, visibility.mask, scoring)
        return masked_sdpa(q, k, v, visibility.mask, scoring)

    def attend_plainly(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scoring: Scoring) -> Tensor:
        return eager_attention(q, k, v, mask, scoring, fp32=self.options.precision != "bfloat16_scores")

    def experts(self, x: Tensor, chosen: Tensor, weights: Tensor, experts: ExpertWeights) -> Tensor:
        if chosen.numel() <= experts.gate.shape[0]:
            return gathered_experts(x, chosen, weights, experts, self.has_inductor and torch.compiler.is_compiling())
        if self.needs_static_shapes():
            return dense_experts(x, chosen, weights, experts)
        return looped_experts(x, chosen, weights, experts, self.linear)

    def takes_causal_flag(self, width: int) -> bool:
        """In place of a mask, in a prefill of this width."""
        return self.attention_path == "flash_causal" and not (self.options.flash_fp8 and self.options.quantizes)

    def largest_fp8(self) -> float:
        if self.fp8_card not in FP8_LIMITS:
            raise DeviceError(f"FP8 needs a Gaudi 2 or 3, and this card is a {self.fp8_card.upper()}")
        return FP8_LIMITS[self.fp8_card]

    def to_fp8(self, x: Tensor, scale: Tensor) -> Tensor:
        return rounded(x, scale, self.largest_fp8())

    def widen_fp8(self, values: Tensor) -> Tensor:
        """To fp32."""
        return values.float()

    def from_fp8(self, x: Scaled) -> Tensor:
        return (x.values.float() * x.scale).to(self.dtype)

    def fp8_matmul(self, a: Scaled, b: Scaled, transposed: bool, dtype: torch.dtype) -> Tensor:
        """`a @ b`, or `a @ b.mT`, summed in fp32."""
        right = b.values.float()
        return (a.values.float() @ (right.mT if transposed else right) * (a.scale * b.scale)).to(dtype)

    def fp8_linear(self, x: Scaled, weight: Scaled, bias: Tensor | None) -> Tensor:
        out = self.fp8_matmul(x, weight, True, torch.float32)
        return (out if bias is None else out + bias).to(self.dtype)

    def attend_fp8(self, q: Scaled, k: Scaled, v: Scaled, visibility: Visibility, scoring: Scoring) -> Tensor:
        """The probabilities stay in the model's dtype: those of a long context span more than FP8's range."""
        assert visibility.mask is not None
        shape, (batch, kv_heads, span, head_dim) = q.values.shape, k.values.shape
        grouped = Scaled(q.values.reshape(batch, kv_heads, -1, head_dim), q.scale)
        dtype = self.dtype if self.options.precision == "bfloat16_scores" else torch.float32
        scores = scoring.scores(self.fp8_matmul(grouped, k, True, dtype).view(*shape[:3], span))
        probabilities = masked_softmax(scores, visibility.mask, scoring.sinks).to(self.dtype)
        return (probabilities.reshape(batch, kv_heads, -1, span) @ self.from_fp8(v)).view(shape)

    def pack(self, weight: Codes) -> Packed:
        if weight.is_fp8:
            return Fp8Weight.of(weight, self.largest_fp8(), self.device)
        if weight.zeros is None:
            return Fp4Weight.of(weight, self.device)
        fast = self.int4_rows and self.dtype == torch.bfloat16 and Int4Weight.of(weight, self.device, self.int4_rows)
        return fast or PackedWeight.of(weight, self.dtype, self.device)

    def packed_linear(self, x: Tensor, weight: Packed) -> Tensor:
        if isinstance(weight, Fp8Weight | Fp4Weight):
            return self.linear(x, weight.dequantized(self.widen_fp8).to(x.dtype))
        return weight.multiply(x, self.linear)

    def needs_static_shapes(self) -> bool:
        """Whether the code now running may neither read from the device nor let data decide a shape."""
        return torch.compiler.is_compiling()

    def upload(self, values: Sequence[Any], dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.tensor(values, dtype=dtype).to(self.device)

    def record(self, step: StepFunction, inputs: Sequence[Tensor]) -> StepFunction:
        """`step` as a graph that replays on new inputs of these shapes. Each replay reuses the same outputs."""
        raise NotImplementedError(f"{type(self).__name__} records no graphs")

    def unrecorded(self, work: Callable[[], Tensor]) -> Tensor:
        """A graph that can call back into Python runs `work` anew at each replay, with no need of static shapes."""
        return work()

    @property
    def compiles_prefill(self) -> bool:
        return self.compiles_shapes and not self.records_quickly

    @property
    def compiles_shapes(self) -> bool:
        """Whether the first use of a shape costs more than later ones."""
        return self.records_graphs or self.compiler is not None

    @property
    def graph_count(self) -> int:
        return self.recorded_graphs + (self.compiler.graph_count if self.compiler else 0)

    @property
    def compiled_shapes(self) -> int | None:
        """On a device that compiles whatever it runs: how often it has done so, or None if it does not tell."""
        return 0

    @property
    def fallbacks(self) -> Counter[str]:
        """By op, how often the host has computed it in the device's place."""
        return Counter()

    def reset_peak_memory(self) -> None:  # noqa: B027
        """Start the peak anew, on a device that has memory of its own."""

    def flush(self) -> None:  # noqa: B027
        """Launch the queued operations, on a device that queues them."""

    def synchronize(self) -> None:  # noqa: B027
        """Wait for the device, if it runs ahead of the host."""

    def notes(self) -> list[str]:
        """Where this run does not do literally what its options say."""
        if self.options.softmax_bf16 and self.attention_path != "eager":
            return ["--attn_softmax_bf16 has no effect here: torch's flash attention keeps scores in fp32"]
        return []

    def software(self) -> dict[str, str]:
        """The versions that decide this device's speed."""
        return {"torch": str(torch.__version__)}

    @abstractmethod
    def describe(self) -> str:
        """The device, for people and as the key of throughput thresholds."""

    @abstractmethod
    def memory(self) -> Memory: ...
