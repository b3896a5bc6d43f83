"""HPU graphs. A replay repeats the recorded ops on the recorded memory, and runs none of the caller's Python."""

import contextlib
import functools
import os
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gaudi_models.runtime.emulator.calls import tensors_in
from gaudi_models.runtime.emulator.card import CARD, CardError, NotEmulated, Operation
from gaudi_models.runtime.emulator.placement import on_card, view_history


class HPUGraph:
    def __init__(self) -> None:
        if not CARD.lazy:
            raise CardError("HPUGraph class is available in lazy mode only.")
        self._operations: list[Operation] | None = None

    def capture_begin(self, dry_run: bool = False) -> None:
        if dry_run:
            raise NotEmulated("dry runs")
        if CARD.tape is not None:
            raise CardError("a graph is already being captured")
        CARD.mark_step()
        CARD.tape = []

    def capture_end(self) -> None:
        self._operations, CARD.tape = CARD.tape, None
        CARD.mark_step()

    def replay(self, asynchronous: bool = False) -> None:
        if self._operations is None or CARD.tape is not None:
            raise CardError("only a captured graph can be replayed, and not inside another capture")
        CARD.mark_step()
        with torch._C.DisableTorchFunction(), torch.no_grad():
            for function, args, kwargs, results in self._operations:
                for kept, new in zip(results, tensors_in(function(*args, **kwargs)), strict=True):
                    if kept is not None:
                        kept.copy_(new)
        CARD.launch()

    def reset(self) -> None:
        self._operations = None


@contextlib.contextmanager
def graph(hpu_graph: HPUGraph, stream: Any = None, dry_run: bool = False) -> Iterator[None]:
    hpu_graph.capture_begin(dry_run)
    try:
        yield
    finally:
        hpu_graph.capture_end()


class _Entry(NamedTuple):
    graph: HPUGraph
    inputs: list[Tensor]  # the first caller's own tensors
    outputs: Any


def _cache_key(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        if not on_card(value):
            raise CardError(f"a graph's input of shape {list(value.shape)} is on the host")
        return value.shape, view_history(value)  # not its dtype
    if isinstance(value, dict):
        return _cache_key(tuple(value.items()))
    if isinstance(value, (tuple, list)):
        return tuple(map(_cache_key, value))
    return hash(value)  # so -1 and -2 collide, and an object's contents count for nothing


@contextlib.contextmanager
def _overwritten(buffers: list[Tensor], inputs: list[Tensor]) -> Iterator[None]:
    for buffer, new in zip(buffers, inputs, strict=True):
        buffer.copy_(new)
    yield


@contextlib.contextmanager
def _rebound(buffers: list[Tensor], inputs: list[Tensor]) -> Iterator[None]:
    """As if the graph ran on the new inputs: they take its changes, and the first caller's are left alone."""
    others = [index for index, new in enumerate(inputs) if new is not buffers[index]]  # A cache is always the same.
    buffers, inputs = [buffers[index] for index in others], [inputs[index] for index in others]
    with torch._C.DisableTorchFunction():
        before = [(buffer, buffer.clone()) for buffer in buffers]
        for buffer, value in zip(buffers, [new.clone() for new in inputs], strict=True):
            buffer.copy_(value)
    yield
    with torch._C.DisableTorchFunction():
        after = [(new, buffer.clone()) for buffer, new in zip(buffers, inputs, strict=True)]
        for tensor, value in before + after:
            tensor.copy_(value)


def wrap_in_hpu_graph_func(
    func: Callable[..., Any],
    asynchronous: bool = False,
    disable_tensor_cache: bool = False,
    dry_run: bool = False,
    max_graphs: int | None = None,
) -> Any:
    entries: dict[Hashable, _Entry] = {}
    rebinds = os.environ.get("PT_HPUGRAPH_DISABLE_TENSOR_CACHE", str(int(disable_tensor_cache))) == "1"

    @functools.wraps(func)
    def call(*args: Any, bypass_hpu_graphs: bool = False, **kwargs: Any) -> Any:
        for consumed in ("warmup_mode", "cache_tensors_list"):
            kwargs.pop(consumed, None)
        if bypass_hpu_graphs:
            return func(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            key, inputs = (_cache_key((args, kwargs)), torch.is_autocast_enabled("hpu")), tensors_in((args, kwargs))
        if entry := entries.get(key):
            with (_rebound if rebinds else _overwritten)(entry.inputs, inputs):
                entry.graph.replay(asynchronous)
            return entry.outputs
        if max_graphs is not None and len(entries) >= max_graphs:
            return func(*args, **kwargs)
        with graph(recording := HPUGraph(), dry_run=dry_run):
            outputs = func(*args, **kwargs)
        entries[key] = _Entry(recording, inputs, outputs)
        return outputs

    call.clear_cache = entries.clear  # type: ignore[attr-defined]
    return call


def wrap_in_hpu_graph(
    module: Any,
    asynchronous: bool = False,
    disable_tensor_cache: bool = False,
    dry_run: bool = False,
    max_graphs: int | None = None,
) -> Any:
    module.forward = wrap_in_hpu_graph_func(module.forward, asynchronous, disable_tensor_cache, dry_run, max_graphs)
    module.clear_cache = module.forward.clear_cache
    module.clear_inputs = lambda: None  # it frees memory, and changes no result
    return module
