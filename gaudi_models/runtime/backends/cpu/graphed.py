"""The CPU under graphs: a decode step is recorded, and runs on our own kernels where they fit."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from gaudi_models.base.options import RunOptions
from gaudi_models.runtime.backends.attention import Scoring, Visibility
from gaudi_models.runtime.backends.base import Packed, StepFunction
from gaudi_models.runtime.backends.cpu import kernels
from gaudi_models.runtime.backends.cpu.backend import CpuBackend
from gaudi_models.runtime.backends.cpu.graphs import Recording
from gaudi_models.runtime.backends.cpu.library import Call, library
from gaudi_models.runtime.backends.cpu.slabs import SlabWeight
from gaudi_models.runtime.backends.experts import ExpertWeights
from gaudi_models.runtime.backends.fp8 import Scaled
from gaudi_models.runtime.backends.packed import Codes


class GraphedCpuBackend(CpuBackend):
    records_graphs = records_quickly = True

    def __init__(self, options: RunOptions) -> None:
        super().__init__(options)
        library()
        self._recording: Recording | None = None

    def record(self, step: StepFunction, inputs: Sequence[Tensor]) -> StepFunction:
        self.recorded_graphs += 1
        if len(inputs[0]) > kernels.MOST_ROWS:  # Python's share of such a step is small, and its tensors are large.
            return step
        kept, self._recording = [each.clone() for each in inputs], Recording()
        try:
            with self._recording as recording:
                outputs = step(*kept)
        finally:
            self._recording = None
        return recording.finish(kept, outputs)

    def needs_static_shapes(self) -> bool:
        return self._recording is not None

    def unrecorded(self, work: Callable[[], Tensor]) -> Tensor:
        recording, self._recording = self._recording, None
        try:
            return recording.add_python(work) if recording else work()
        finally:
            self._recording = recording

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return self._by(kernels.linear(x, weight, bias), partial(super().linear, x, weight, bias))

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
        return self._by(kernels.rms_norm(x, weight, eps, offset), partial(super().rms_norm, x, weight, eps, offset))

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return self._by(kernels.rotate(x, cos, sin), partial(super().rotate, x, cos, sin))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, visibility: Visibility, scoring: Scoring) -> Tensor:
        mask = None if self.options.precision == "bfloat16_scores" else visibility.mask
        call = None if mask is None else kernels.attend(q, k, v, mask, scoring)
        return self._by(call, partial(super().attend, q, k, v, visibility, scoring))

    def pack(self, weight: Codes) -> Packed:
        return (self.dtype == torch.bfloat16 and SlabWeight.of(weight)) or super().pack(weight)

    def packed_linear(self, x: Tensor, weight: Packed) -> Tensor:
        call = kernels.slab_linear(x, weight) if isinstance(weight, SlabWeight) else None
        return self._by(call, partial(super().packed_linear, x, weight))

    def experts(self, x: Tensor, chosen: Tensor, weights: Tensor, experts: ExpertWeights) -> Tensor:
        return self.unrecorded(partial(super().experts, x, chosen, weights, experts))

    def fp8_linear(self, x: Scaled, weight: Scaled, bias: Tensor | None) -> Tensor:
        return self.unrecorded(partial(super().fp8_linear, x, weight, bias))

    def attend_fp8(self, q: Scaled, k: Scaled, v: Scaled, visibility: Visibility, scoring: Scoring) -> Tensor:
        return self.unrecorded(partial(super().attend_fp8, q, k, v, visibility, scoring))

    def _by(self, call: Call | None, by_torch: Callable[[], Tensor]) -> Tensor:
        if call is None or torch.is_grad_enabled():  # Our kernels have no gradients.
            return self.unrecorded(by_torch)
        return self._recording.add_call(call) if self._recording else call()
