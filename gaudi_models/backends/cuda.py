"""NVIDIA GPUs: CUDA graphs."""

import os
from collections.abc import Sequence

import torch
from torch import Tensor

from gaudi_models.backends.base import Backend, Memory, StepFunction
from gaudi_models.backends.compiler import RegionCompiler
from gaudi_models.errors import DeviceError
from gaudi_models.options import RunOptions


class CudaBackend(Backend):
    collective_library = "nccl"

    def __init__(self, options: RunOptions) -> None:
        super().__init__(options)
        index, count = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
        if index >= count:
            raise DeviceError(f"--device cuda: rank {index} needs a GPU, and torch sees {count}")
        self.device = torch.device("cuda", index)
        torch.cuda.set_device(self.device)
        self.records_graphs = options.graphs
        self._recording = False
        if options.compile:
            self.compiler = RegionCompiler("inductor", options.static_compile)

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
            with torch.cuda.graph(graph):
                output = step(*buffers)
        finally:
            self._recording = False
        self.recorded_graphs += 1

        def replay(*new_inputs: Tensor) -> Tensor:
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

    def memory(self) -> Memory:
        total = torch.cuda.get_device_properties(self.device).total_memory
        return Memory(torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated(), total)
