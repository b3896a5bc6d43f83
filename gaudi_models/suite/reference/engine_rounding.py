"""Rounding activations and the KV cache in transformers' model as another engine does, in any architecture.

This only measures noise. The reference that an engine is held to never rounds them.
"""

import contextlib
import functools
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gaudi_models.errors import CheckpointError
from gaudi_models.inputs.checkpoint import Checkpoint
from gaudi_models.inputs.quantization import declared_rounding
from gaudi_models.suite.reference.formats.linears import layer_of, tail
from gaudi_models.suite.reference.formats.rounding import Rounding, StoredRounding

# Each product's first argument that is no bias. The weight follows it.
_PRODUCTS = {F.linear: 0, torch.matmul: 0, Tensor.matmul: 0, Tensor.__matmul__: 0, torch.bmm: 0, torch.addmm: 1}
_ROUTER = re.compile(r"\.(gate|shared_expert_gate|router(\.\w+)?)$")
_SECOND_PRODUCT = re.compile(r"down|w2|output")  # of an expert
_FLAG = "--engine-rounds (in a recording, engine_rounds)"


def install(stated: tuple[str, ...], model: Any, checkpoint: Checkpoint) -> None:
    """Rounds what the user has stated, and what the checkpoint declares."""
    stored, declared = StoredRounding(checkpoint), declared_rounding(checkpoint)
    model.rounds_coarsely = bool(stated or declared)
    if not stated and declared:
        _say(checkpoint.folder, declared, f"so the limits allow for that. To tighten them, set {_FLAG} to nothing")
    if "activations" in (*stated, *declared):
        _round_activations(model, checkpoint, stored.inputs())
    if "cache" in (*stated, *declared):
        rounding = functools.cache(stored.cache)
        # Only what passes through a cache can be told to be keys and values in every architecture.
        model.register_forward_pre_hook(lambda _, args, kwargs: (args, kwargs | {"use_cache": True}), with_kwargs=True)
        _around(model, partial(_rounded_caches, rounding))


def say_what_float32_leaves_out(model: Any, checkpoint: Checkpoint) -> None:
    """FP8 kernels take no fp32, so an fp32 run is held to its own far tighter limits."""
    if declared := declared_rounding(checkpoint):
        advice = f"which float32's limits do not allow for. If the engine rounds them, say so with {_FLAG}"
        _say(checkpoint.folder, declared, advice)


@functools.cache
def _say(folder: Path, declared: tuple[str, ...], advice: str) -> None:
    print(f"{folder} declares rounded {' and '.join(declared)}, {advice}.", file=sys.stderr)


def _round_activations(model: Any, checkpoint: Checkpoint, stored: Mapping[str, Rounding]) -> None:
    from transformers.pytorch_utils import Conv1D

    # An engine that multiplies plain weights in FP8 must round those too.
    is_plain = not stored
    by_tail = {tail(name): stored[name] for name in sorted(stored, key=lambda name: "vis" not in name)}
    known = {tail(name) for name, _ in model.named_modules()}
    # transformers renames some modules as it loads them, and stacks the experts.
    renamed: dict[int | None, dict[str, Rounding]] = defaultdict(dict)
    for name, rounding in by_tail.items():
        if name not in known:
            renamed[layer_of(name)][name] = rounding
    chosen: dict[nn.Module, Callable[[str], Rounding]] = {}
    for name, module in model.named_modules():
        others = renamed[layer_of(name)]
        if isinstance(module, nn.Linear | Conv1D):
            ending = "." + name.rpartition(".")[2]
            alike = (each for other, each in others.items() if other.endswith(ending) and ".experts." not in other)
            found = by_tail.get(tail(name)) or next(alike, None)
            if not found and ".experts." in name and any(".experts." in other for other in others):
                found = _for_experts(others, ending)
            if found or (is_plain and layer_of(name) is not None and not _ROUTER.search(name)):
                chosen[module] = partial(_for_a_linear, found or Rounding())
        elif _holds_experts(module) and (is_plain or others or tail(name) in by_tail):
            chosen[module] = partial(_for_experts, others)
    if not chosen:
        how = checkpoint.quantization or "plain"
        raise CheckpointError(f"{checkpoint.folder}: no linear of transformers' model matches these {how} weights")
    for module, rounding_for in chosen.items():
        _around(module, partial(_RoundedProducts, module, rounding_for, is_plain))


def _holds_experts(module: nn.Module) -> bool:
    return not isinstance(module, nn.Conv1d) and any(each.dim() == 3 for each in module.parameters(recurse=False))


def _for_a_linear(rounding: Rounding, weight: str) -> Rounding:
    return rounding


def _for_experts(stored: Mapping[str, Rounding], weight: str) -> Rounding:
    """As in vLLM, a layer's experts share the largest of their scales."""
    second = bool(_SECOND_PRODUCT.search(weight))
    alike = (each for name, each in stored.items() if bool(_SECOND_PRODUCT.search(name)) == second)
    return max(alike, key=lambda each: each.scale or 0, default=Rounding())


class _RoundedProducts(TorchFunctionMode):
    """Rounds whatever is multiplied by one of the module's own weights."""

    def __init__(self, module: nn.Module, rounding_for: Callable[[str], Rounding], rounds_weights: bool) -> None:
        super().__init__()
        self._module, self._rounding_for, self._rounds_weights = module, rounding_for, rounds_weights

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if (at := _PRODUCTS.get(func)) is not None and len(args) > at + 1:
            x, weight = args[at : at + 2]
            for name, own in self._module.named_parameters(recurse=False):
                if own.untyped_storage().data_ptr() == weight.untyped_storage().data_ptr():
                    rounding = self._rounding_for(name)
                    weight = replace(rounding, scale=None)(weight) if self._rounds_weights else weight
                    args = (*args[:at], rounding(x), weight, *args[at + 2 :])
                    break
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def _rounded_caches(rounding: Callable[[int, str], Rounding]) -> Iterator[None]:
    from transformers import Cache

    def rounded(update: Callable[..., Any]) -> Callable[..., Any]:
        def run(cache: Any, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
            keys, values = rounding(layer_idx, "k")(key_states), rounding(layer_idx, "v")(value_states)
            return update(cache, keys, values, layer_idx, *args, **kwargs)

        return run

    def family(kind: type) -> set[type]:
        return {kind}.union(*map(family, kind.__subclasses__()))

    with contextlib.ExitStack() as patches:
        for kind in family(Cache):
            if update := vars(kind).get("update"):
                patches.enter_context(patch.object(kind, "update", rounded(update)))
        yield


def _around(module: nn.Module, context: Callable[[], contextlib.AbstractContextManager[Any]]) -> None:
    forward = module.forward

    @functools.wraps(forward)  # transformers reads the signature.
    def run(*args: Any, **kwargs: Any) -> Any:
        with context():
            return forward(*args, **kwargs)

    module.forward = run
