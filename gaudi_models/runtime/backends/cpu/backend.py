"""The CPU with no graphs: each op runs by itself, or is compiled."""

import resource
import sys

import psutil
import torch
import torch.nn.functional as F
from torch import Tensor

from gaudi_models.base.options import RunOptions
from gaudi_models.devices.choosing import NO_CXX, find_cxx
from gaudi_models.devices.processor import lacks_a_bf16_library, prefers_onednn, processor_name
from gaudi_models.errors import DeviceError
from gaudi_models.runtime.backends.attention import Scoring, Visibility, unpadded_causal_sdpa
from gaudi_models.runtime.backends.base import Backend, Memory, Packed
from gaudi_models.runtime.backends.compiler import RegionCompiler
from gaudi_models.runtime.backends.cpu import kernels
from gaudi_models.runtime.backends.cpu.library import can_build
from gaudi_models.runtime.backends.experts import ExpertWeights, looped_experts
from gaudi_models.runtime.backends.floats import Fp4Weight, Fp8Weight
from gaudi_models.runtime.backends.fp8 import Scaled

_ROWS_WORTH_WIDENING = 8
_WEIGHTS_WORTH_A_CHOICE = 2**16  # of another library than the usual one
_WIDENED_AT_ONCE = 2**21  # weights
_FP8_WIDENED_AT_ONCE = 2**18  # so that they stay in the processor's cache
_FP16_OVER_FP8 = 2**8  # their exponents' biases are 15 and 7


class CpuBackend(Backend):
    device = torch.device("cpu")
    collective_library = "gloo"
    stop_check_interval = 1
    scores_at_once = 2**21
    int4_rows = 128

    def __init__(self, options: RunOptions) -> None:
        super().__init__(options)
        self.slow_bf16, self.slow_fp32 = lacks_a_bf16_library(), prefers_onednn()
        if options.compile:
            if not find_cxx():
                raise DeviceError(NO_CXX)
            self.compiler = RegionCompiler("inductor", options.static_compile)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        rows, compiling = x.shape[:-1].numel(), torch.compiler.is_compiling()
        if compiling and rows == 1:
            # On one row, a compiled multiply and sum reads the weights faster than the matmul library.
            out = (x.float()[..., None, :] * weight.float()).sum(-1)
            return (out if bias is None else out + bias).to(x.dtype)
        if compiling:
            return super().linear(x, weight, bias)
        slow_bf16 = self.slow_bf16 and x.dtype == torch.bfloat16
        if weight.numel() >= _WEIGHTS_WORTH_A_CHOICE and weight.is_contiguous() and not torch.is_grad_enabled():
            if self.slow_fp32 and x.dtype == torch.float32:
                return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
            if slow_bf16 and can_build() and (call := kernels.linear(x, weight, bias)):
                return call()
        if (slow_bf16 or x.dtype == torch.float16) and rows >= _ROWS_WORTH_WIDENING:
            return widened_linear(x, weight, bias)
        return super().linear(x, weight, bias)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, visibility: Visibility, scoring: Scoring) -> Tensor:
        if visibility.mask is None and not self.needs_static_shapes() and not visibility.padding.any():
            return unpadded_causal_sdpa(q, k, v, scoring)  # here, looking at the padding is free
        return super().attend(q, k, v, visibility, scoring)

    def fp8_linear(self, x: Scaled, weight: Scaled, bias: Tensor | None) -> Tensor:
        if torch.compiler.is_compiling():
            return super().fp8_linear(x, weight, bias)
        wide, step = x.values.float(), max(1, _FP8_WIDENED_AT_ONCE // weight.values.shape[1])
        out = torch.cat([F.linear(wide, _as_fp16(part).float()) for part in weight.values.split(step)], -1)
        out *= x.scale * weight.scale * _FP16_OVER_FP8
        return (out if bias is None else out + bias).to(self.dtype)

    def widen_fp8(self, values: Tensor) -> Tensor:
        return values.float() if torch.compiler.is_compiling() else _as_fp16(values).float().mul_(_FP16_OVER_FP8)

    def packed_linear(self, x: Tensor, weight: Packed) -> Tensor:
        if torch.compiler.is_compiling() or not isinstance(weight, Fp8Weight | Fp4Weight):
            return super().packed_linear(x, weight)
        step = max(1, _FP8_WIDENED_AT_ONCE // x.shape[-1])
        parts = (weight.dequantized(self.widen_fp8, slice(at, at + step)) for at in range(0, len(weight.scales), step))
        return torch.cat([self.linear(x, part.to(x.dtype)) for part in parts], -1)

    def experts(self, x: Tensor, chosen: Tensor, weights: Tensor, experts: ExpertWeights) -> Tensor:
        if self.needs_static_shapes():
            return super().experts(x, chosen, weights, experts)
        return looped_experts(x, chosen, weights, experts, self.linear)  # here, reading the routing is free

    def describe(self) -> str:
        return f"cpu ({processor_name()}, {torch.get_num_threads()} threads)"

    def memory(self) -> Memory:
        now = psutil.Process().memory_info().rss
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return Memory(now, max(now, peak), psutil.virtual_memory().total)


def widened_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A 16-bit product by the fp32 library. As in a 16-bit kernel, sums are in fp32 and are rounded once."""
    wide, out = x.float(), x.new_empty(*x.shape[:-1], weight.shape[0])
    step = max(1, _WIDENED_AT_ONCE // max(1, weight.shape[1]))
    for start in range(0, weight.shape[0], step):
        part = slice(start, start + step)
        out[..., part] = F.linear(wide, weight[part].float(), None if bias is None else bias[part].float())
    return out


def _as_fp16(weight: Tensor) -> Tensor:
    """Finite FP8 values, 256 times too small. Moving the bits is vectorised, and torch's own cast is not."""
    sign_and_seven_bits = -0x4080
    return weight.view(torch.int8).short().bitwise_left_shift_(7).bitwise_and_(sign_and_seven_bits).view(torch.float16)
