"""NVIDIA GPUs: CUDA graphs."""

import os
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from gaudi_models.base.options import RunOptions
from gaudi_models.errors import DeviceError
from gaudi_models.runtime.backends.base import Backend, Memory, StepFunction
from gaudi_models.runtime.backends.compiler import RegionCompiler
from gaudi_models.runtime.backends.experts import ExpertWeights, fits_grouped_mm, grouped_experts
from gaudi_models.runtime.backends.fp8 import Scaled, fits_scaled_mm, scaled_mm_linear

# Compute capabilities.
_INT4_SINCE, _FP8_SINCE = (8, 0), (8, 9)
_GROUPED_MM_MAJORS = (9, 10)  # elsewhere, torch reads the groups back to the host
_INT4_ROWS = 32


class CudaBackend(Backend):
    collective_library = "nccl"
    has_own_memory = True

    def __init__(self, options: RunOptions) -> None:
        super().__init__(options)
        index, count = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
        if index >= count:
            raise DeviceError(f"--device cuda: rank {index} needs a GPU, and torch sees {count}")
        self.device = torch.device("cuda", index)
        torch.cuda.set_device(self.device)
        self.records_graphs = options.graphs
        self._recording = False
        self._graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()
        if options.dtype == "float32":
            torch.backends.cudnn.allow_tf32 = False  # By default, convolutions keep only 10 bits.
        capability = torch.cuda.get_device_capability(self.device)
        self._multiplies_fp8 = capability >= _FP8_SINCE
        self._multiplies_groups = capability[0] in _GROUPED_MM_MAJORS
        self.int4_rows = _INT4_ROWS if capability >= _INT4_SINCE else 0
        if options.compile:
            self.compiler = RegionCompiler("inductor", options.static_compile)

    def fp8_linear(self, x: Scaled, weight: Scaled, bias: Tensor | None) -> Tensor:
        if not (self._multiplies_fp8 and fits_scaled_mm(weight.values)):
            return super().fp8_linear(x, weight, bias)
        out = scaled_mm_linear(x, weight, self.dtype)
        return out if bias is None else out + bias

    def experts(self, x: Tensor, chosen: Tensor, weights: Tensor, experts: ExpertWeights) -> Tensor:
        many = chosen.numel() > len(experts.gate)
        if many and self._multiplies_groups and fits_grouped_mm(experts) and not torch.is_grad_enabled():
            return grouped_experts(x, chosen, weights, experts)
        return super().experts(x, chosen, weights, experts)

    def needs_static_shapes(self) -> bool:
        return super().needs_static_shapes() or self._recording

    def upload(self, values: Sequence[object], dtype: torch.dtype = torch.int32) -> Tensor:
        # From pinned memory, the copy does not wait for the steps queued before it.
        return torch.tensor(values, dtype=dtype, pin_memory=True).to(self.device, non_blocking=True)

    def record(self, step: StepFunction, inputs: Sequence[Tensor]) -> StepFunction:
        buffers = [tensor.clone() for tensor in inputs]
        graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        self._recording = True
        try:
            # Libraries set themselves up on a first call, which a capture does not allow.
            # Running a step twice is harmless: it writes the same values to the same slots.
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                step(*buffers)
            torch.cuda.current_stream().wait_stream(side)
            # They never run at once, and their outputs are copied, so they share memory. A pool ends with its graphs.
            other = next(iter(self._graphs), None)
            with torch.cuda.graph(graph, pool=other.pool() if other else None):
                output = step(*buffers)
        finally:
            self._recording = False
        self._graphs.add(graph)
        self.recorded_graphs += 1

        def replay(*new_inputs: Tensor) -> tuple[Tensor, ...]:
            for buffer, new in zip(buffers, new_inputs, strict=True):
                buffer.copy_(new)
            graph.replay()
            return output

        return replay

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.device)

    def software(self) -> dict[str, str]:
        return super().software() | {"cuda": str(torch.version.cuda)}

    def describe(self) -> str:
        return f"cuda ({torch.cuda.get_device_name(self.device)})"

    def reset_peak_memory(self) -> None:
        torch.cuda.reset_peak_memory_stats(self.device)

    def memory(self) -> Memory:
        total = torch.cuda.get_device_properties(self.device).total_memory
        return Memory(torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated(), total)
