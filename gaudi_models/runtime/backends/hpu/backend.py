"""A Gaudi in lazy mode, with HPU graphs, or in eager mode, with torch.compile."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from gaudi_models.base.options import RunOptions
from gaudi_models.devices.mode import MODE_VARIABLE
from gaudi_models.errors import DeviceError
from gaudi_models.runtime.backends.attention import LONGEST_UNTILED, Scoring, Visibility
from gaudi_models.runtime.backends.base import Backend, Memory, Packed, StepFunction
from gaudi_models.runtime.backends.compiler import RegionCompiler
from gaudi_models.runtime.backends.experts import ExpertWeights
from gaudi_models.runtime.backends.fp8 import FP8, Scaled
from gaudi_models.runtime.backends.hpu.attention import MOST_FP8_KEYS, WIDEST_HEAD, FusedAttention, needs_gradients
from gaudi_models.runtime.backends.hpu.bridge import Bridge
from gaudi_models.runtime.backends.hpu.quirks import Quirk, quirks_of
from gaudi_models.runtime.backends.packed import PackedWeight

_COMPILE_OPTIONS = {"keep_input_mutations": True, "force_static_compile": True}
# The op has a "gelu" too, and does not say which of the two.
_FUSED_ACTIVATIONS = ("silu", "relu")


class HpuBackend(Backend):
    device = torch.device("hpu")
    collective_library = "hccl"
    has_inductor = False
    has_own_memory = True

    def __init__(self, options: RunOptions) -> None:
        super().__init__(options)
        self.bridge = bridge = Bridge()
        self.emulated = bridge.emulated
        self.mode = "lazy" if bridge.lazy else "eager"
        if options.needed_mode not in ("", self.mode):
            raise DeviceError(
                f"this run needs {options.needed_mode} mode, and Habana's plugin was loaded in {self.mode} mode; "
                f"set {MODE_VARIABLE}={int(not bridge.lazy)} before torch is imported"
            )
        self.fp8_card = bridge.generation.lower()
        if options.quantizes:
            self.largest_fp8()  # It raises on a card that has no FP8.
        self.quirks = quirks_of(bridge.release, bridge.generation)
        self._met: list[Quirk] = []
        self.fused_attention = self._choose_attention()
        if self.fused_attention is None:
            self.attention_path = "eager"
        self._fuses_rope = "rope" not in options.plain_ops
        self._fuses_rms_norm = "rms_norm" not in options.plain_ops
        self._fuses_experts = "experts" not in options.plain_ops and not (
            self._meets(Quirk.NO_FUSED_EXPERTS) or (not bridge.lazy and self._meets(Quirk.EAGER_EXPERTS_RUN_ALL))
        )
        self.records_graphs = options.graphs
        if options.compile:
            self.compiler = RegionCompiler("hpu_backend", static=True, options=_COMPILE_OPTIONS)

    def _meets(self, quirk: Quirk) -> bool:
        """Whether this card has the quirk; if so, the run will say so."""
        self._met += [quirk] if quirk in self.quirks else []
        return quirk in self.quirks

    def _choose_attention(self) -> FusedAttention | None:
        options = self.options
        # The default softmax rounds bf16 scores, which ruins any model whose scores are large.
        fp32 = options.precision == options.dtype == "bfloat16"
        if options.attention == "eager" or self._meets(Quirk.NO_FUSED_ATTENTION):
            return None
        if options.dtype == "float16":  # on every release: the bridge's tests try fp32 and bf16 alone
            self._met.append(Quirk.NO_FP16_KERNELS)
            return None
        if fp32 and self._meets(Quirk.NO_FP32_SOFTMAX):
            return None
        causal = options.attention == "flash_causal"
        return FusedAttention(
            self.bridge.attention,
            softmax_mode="fp32" if fp32 else "fast" if options.fast_softmax else "None",
            recompute=options.recompute,
            takes_lengths=not (fp32 and causal and self._meets(Quirk.NO_LENGTHS_WITH_FP32_SOFTMAX)),
        )

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
        if not self._fuses_rms_norm:
            return super().rms_norm(x, weight, eps, offset)
        if offset:  # in fp32, since bf16 would round 1 + w
            return self.bridge.rms_norm.apply(x.float(), weight.float() + offset, eps).to(x.dtype)
        return self.bridge.rms_norm.apply(x, weight, eps)

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        if not self._fuses_rope:
            return super().rotate(x, cos, sin)
        # The kernel looks positions up in a table. This step's own angles serve as one, a row for each token.
        batch, _, length, head_dim = x.shape
        rows = torch.arange(batch * length, device=x.device).view(batch, length)
        table = (1, 1, batch * length, head_dim)
        return self.bridge.rope.apply(x, cos.reshape(table), sin.reshape(table), rows).to(x.dtype)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, visibility: Visibility, scoring: Scoring) -> Tensor:
        if visibility.mask is not None and q.shape[-1] > WIDEST_HEAD:
            return self.attend_plainly(q, k, v, visibility.mask, scoring)
        fused = self.fused_attention if scoring.is_fusable else None
        return (fused or super().attend)(q, k, v, visibility, scoring)

    def experts(self, x: Tensor, chosen: Tensor, weights: Tensor, experts: ExpertWeights) -> Tensor:
        trains = torch.is_grad_enabled() and needs_gradients(x, weights, *experts.projections())
        if trains or not (self._fuses_experts and experts.activation in _FUSED_ACTIVATIONS):  # the op has no backward
            return super().experts(x, chosen, weights, experts)
        gate, up, down = (list(stacked.unbind()) for stacked in experts.projections())
        linear_layout, first, last = True, 0, len(gate) - 1
        return torch.ops.hpu.mixture_of_experts(
            x, chosen, weights.to(x.dtype), gate, up, down, linear_layout, experts.activation, first, last
        )

    def takes_causal_flag(self, width: int) -> bool:
        fused = self.fused_attention
        if self.attention_path != "flash_causal" or fused is None:
            return False
        if width > LONGEST_UNTILED and not fused.recompute:  # the kernel would keep a square of probabilities
            return False
        return super().takes_causal_flag(width) or (fused.takes_lengths and self._fuses_fp8)

    @property
    def _fuses_fp8(self) -> bool:
        return self.fused_attention is not None and self.dtype == torch.bfloat16  # the kernel answers in bf16

    def to_fp8(self, x: Tensor, scale: Tensor) -> Tensor:
        return torch.ops.hpu.cast_to_fp8_v2(x, scale.reciprocal(), False, False, FP8)[0]

    def from_fp8(self, x: Scaled) -> Tensor:
        return torch.ops.hpu.cast_from_fp8(x.values, x.scale, self.dtype)

    def widen_fp8(self, values: Tensor) -> Tensor:
        return torch.ops.hpu.cast_from_fp8(values, None, torch.float32)

    def fp8_matmul(
        self, a: Scaled, b: Scaled, transposed: bool, dtype: torch.dtype, bias: Tensor | None = None
    ) -> Tensor:
        return torch.ops.hpu.fp8_gemm_v2(
            a.values, False, b.values, transposed, None, dtype, a.scale, b.scale, bias, False
        )

    def fp8_linear(self, x: Scaled, weight: Scaled, bias: Tensor | None) -> Tensor:
        return self.fp8_matmul(x, weight, True, self.dtype, bias)

    def attend_fp8(self, q: Scaled, k: Scaled, v: Scaled, visibility: Visibility, scoring: Scoring) -> Tensor:
        if not (self.fused_attention and self._fuses_fp8) or not scoring.is_fusable:
            return super().attend_fp8(q, k, v, visibility, scoring)
        if k.values.shape[2] > MOST_FP8_KEYS:
            return self.fused_attention(self.from_fp8(q), self.from_fp8(k), self.from_fp8(v), visibility, scoring)
        return self.fused_attention.in_fp8(self.bridge.fp8_attention, q, k, v, visibility, scoring)

    def packed_linear(self, x: Tensor, weight: Packed) -> Tensor:
        has_kernel = self.dtype != torch.float16 and Quirk.NO_INT4 not in self.quirks
        if not (has_kernel and isinstance(weight, PackedWeight) and weight.bits == 4):
            return super().packed_linear(x, weight)
        return x @ torch.ops.hpu.convert_from_uint4(weight.codes, weight.scales, weight.zeros, self.dtype)

    def needs_static_shapes(self) -> bool:
        return True

    def record(self, step: StepFunction, inputs: Sequence[Tensor]) -> StepFunction:
        graph = self.bridge.hpu.wrap_in_hpu_graph_func(step)

        def replay(*tensors: Tensor) -> tuple[Tensor, ...]:
            # Copies, since a graph overwrites the tensors of its first call, and a view would count as a new shape.
            return graph(*(tensor.clone() for tensor in tensors))

        self.flush()
        replay(*inputs)  # a step may run twice: it writes the same values to the same slots
        self.recorded_graphs += 1
        return replay

    @property
    def compiles_shapes(self) -> bool:
        return True

    @property
    def compiled_shapes(self) -> int | None:
        self.synchronize()  # the compiler runs behind the host
        is_counted = self.bridge.compilations and (self.bridge.lazy or self.compiler)  # Single ops raise no event.
        return self.bridge.compiled_shapes() if is_counted else None

    @property
    def fallbacks(self) -> Counter[str]:
        return self.bridge.fallbacks()

    def flush(self) -> None:
        if self.bridge.lazy:
            self.bridge.core.mark_step()

    def synchronize(self) -> None:
        self.flush()
        self.bridge.hpu.synchronize()

    def notes(self) -> list[str]:
        facts = [quirk.value for quirk in self._met]
        facts += [] if self.bridge.compilations else ["metrics are off, so recompiles and fallbacks go uncounted"]
        return [f"on {self.bridge.generation} with release {self._release}, {fact}" for fact in facts]

    def software(self) -> dict[str, str]:
        return super().software() | {"gaudi": self._release}

    def describe(self) -> str:
        facts = f"release {self._release}, {self.mode} mode"
        if self.emulated:
            return f"hpu-emulated (a CPU standing in for {self.bridge.generation}, {facts})"
        return f"hpu ({self.bridge.generation}, {facts})"

    def reset_peak_memory(self) -> None:
        self.bridge.hpu.reset_peak_memory_stats()

    def memory(self) -> Memory:
        figures = self.bridge.hpu.memory_stats()
        return Memory(figures["InUse"], figures["MaxInUse"], figures["Limit"])

    @property
    def _release(self) -> str:
        return self.bridge.release or "unknown"
