"""A graph on a CPU: one step's work on fixed tensors, noted once and replayed.

Neighbouring calls of our kernels replay as one. Any other op is torch's, and is called again from Python.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from gaudi_models.runtime.backends.base import StepFunction
from gaudi_models.runtime.backends.cpu.kernels import OF_TORCH
from gaudi_models.runtime.backends.cpu.library import Call, Calls

_READING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_EMPTY = torch.ops.aten.new_empty.default


class Recording(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._work: list[Call | Callable[[], Any]] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing here is compiled, and dynamo takes seconds to import.

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if op in OF_TORCH and not kwargs and (call := OF_TORCH[op](*args)):
            return self.add_call(call)
        if _reads_values(op, args):
            raise RuntimeError(f"{op} reads a tensor's values, so a graph cannot hold it")
        result = op(*args, **(kwargs or {}))
        # A later op may reshape a tensor in place, and these views keep today's shape.
        args, kwargs, outputs = tree_map_only(Tensor, Tensor.detach, (args, kwargs or {}, tree_leaves(result)))
        again = partial(op, *args, **kwargs)
        if op.namespace == "c10d":
            self._work.append(lambda: tree_leaves(again())[-1].wait())
        elif op._schema.is_mutable:
            if torch.Tag.inplace_view not in op.tags:
                self._work.append(again)
        elif op is not _EMPTY and _memory(outputs) - _memory((args, kwargs)):  # A view needs no replay.
            self._work.append(partial(_fill, outputs, again))
        return result

    def add_call(self, call: Call) -> Tensor:
        self._work.append(call)
        return call()

    def add_python(self, work: Callable[[], Tensor]) -> Tensor:
        """Each replay runs `work` itself. So it may read values, and nothing that it makes on the way is kept."""
        with _disable_current_modes():
            result = work().clone()
        self._work.append(partial(_fill, [result], work))
        return result

    def finish(self, inputs: Sequence[Tensor], outputs: tuple[Tensor, ...]) -> StepFunction:
        stages: list[Any] = []
        for are_ours, run in itertools.groupby(self._work, lambda each: isinstance(each, Call)):
            work: list[Any] = list(run)
            stages += [Calls(work)] if are_ours else work

        def replay(*new_inputs: Tensor) -> tuple[Tensor, ...]:
            for kept, new in zip(inputs, new_inputs, strict=True):
                kept.copy_(new)
            for stage in stages:
                stage()
            return outputs

        return replay


def _reads_values(op: Any, args: tuple[Any, ...]) -> bool:
    if op is torch.ops.aten.index.Tensor:  # Only a mask makes its shape depend on values.
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return not _READING.isdisjoint(op.tags)


def _memory(values: Any) -> set[int]:
    return {each.untyped_storage().data_ptr() for each in tree_leaves(values) if isinstance(each, Tensor)}


def _fill(outputs: list[Tensor], work: Callable[[], Any]) -> None:
    result = work()
    for kept, new in zip(outputs, [result] if isinstance(result, Tensor) else result, strict=True):
        kept.copy_(new)
