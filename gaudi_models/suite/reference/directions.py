"""The directions in which the log-probabilities move when one part of the model is scaled, in any architecture.

A part is whatever a layer adds to the residual stream. The model is watched to find them, so none is assumed.
"""

import contextlib
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from gaudi_models.inputs.architecture import blocks_of, layer_number
from gaudi_models.suite.reference.forward import whole
from gaudi_models.suite.reference.traits import some_tokens
from gaudi_models.suite.store.formats import direction_name

_NUDGE = 0.02
_KINDS = {"attention": r"attn|attention", "MLP": r"mlp|ffn|feed_?forward|moe|^fc|^ff|experts"}
_FEWEST_BANDS = 4
_WORTH_RESUMING = 6  # layers
_SAME = 1e-4  # in a log-probability

Score = Callable[[], Tensor]  # It returns the log-probabilities [steps, tokens] of one row's likely tokens.


@dataclass(frozen=True)
class Direction:
    name: str
    first_layer: int
    modules: Sequence[nn.Module]
    of_scores: bool = False  # If so, these are attentions, whose scores are scaled in place of their outputs.

    @contextlib.contextmanager
    def scaled(self, factor: float) -> Iterator[None]:
        with contextlib.ExitStack() as changes:
            for module in self.modules:
                if self.of_scores:
                    changes.enter_context(patch.object(module, "scaling", vars(module)["scaling"] * factor))
                else:
                    changes.enter_context(module.register_forward_hook(partial(_scale, factor)))
            yield


def directions_of(model: Any, most: float) -> list[Direction]:
    """Neighbouring layers share a direction if there would be more than `most`, so every layer is in one."""
    parts = _parts(model)
    layers = sorted({layer for _, layer in parts})
    bands = max(_FEWEST_BANDS, min(most, len(parts)) * len(layers) // max(1, len(parts)))
    width, found = max(1, math.ceil(len(layers) / bands)), []
    for band in (layers[start : start + width] for start in range(0, len(layers), width)):
        for kind in dict.fromkeys(kind for kind, layer in parts if layer in band):
            modules = [module for layer in band for module in parts.get((kind, layer), ())]
            found.append(Direction(direction_name(kind, band), band[0], list(dict.fromkeys(modules))))
    if attentions := [each for each in model.modules() if isinstance(vars(each).get("scaling"), float)]:
        found.append(Direction(direction_name("attention scores"), 0, attentions, of_scores=True))
    return found


def moves(model: Any, directions: Sequence[Direction], score: Score, exact: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Yields each direction's name, and how far the log-probabilities move for each whole share of scale."""
    resumed = _resumer(model, {each.first_layer for each in directions}, score, exact)
    for direction in directions:
        with resumed(direction.first_layer), direction.scaled(1 + _NUDGE):
            moved = score()
        yield direction.name, (moved - exact) / _NUDGE


def _parts(model: Any) -> dict[tuple[str, int], list[nn.Module]]:
    """Returns the modules by kind and layer. Where one hands its output straight to a norm, the norm is the part."""
    parts: dict[tuple[str, int], list[nn.Module]] = defaultdict(list)
    last: dict[int, tuple[str, Any]] = {}  # by layer: the kind and the output of its latest part

    def note(layer: int, name: str, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        kind, earlier = last.get(layer, ("", None))
        if not isinstance(_first(output), Tensor) or not _first(output).is_floating_point():
            return
        if args and args[0] is earlier:
            parts[kind, layer].pop()
        elif any(weight.dim() > 1 for weight in module.parameters()):
            kind = next((kind for kind, pattern in _KINDS.items() if re.search(pattern, name.lower())), name)
        else:
            return
        parts[kind, layer].append(module)
        last[layer] = kind, _first(output)

    with contextlib.ExitStack() as hooks:
        for place, block in blocks_of(model).items():
            for name, child in block.named_children():
                hooks.enter_context(child.register_forward_hook(partial(note, layer_number(place), name)))
        whole(model, some_tokens(model, 4), 1)
    return parts


def _resumer(model: Any, starts: set[int], score: Score, exact: Tensor) -> Callable[[int], Any]:
    """Returns a context in which a pass skips the layers before a given one. That halves the work."""
    blocks = {block: layer_number(place) for place, block in blocks_of(model).items()}
    kept: dict[int, Any] = {}  # by layer: the output of the one before it

    def copied(output: Any) -> Any:
        return tree_map_only(Tensor, torch.clone, output)

    def keep(block: nn.Module, _: Any, output: Any) -> None:
        if blocks[block] + 1 in starts:
            kept[blocks[block] + 1] = copied(output)

    @contextlib.contextmanager
    def resumed(start: int) -> Iterator[None]:
        """A skipped layer's hooks go too, since they may read its weights from the disk."""
        with contextlib.ExitStack() as patches:
            for block in (block for block, layer in blocks.items() if layer < start and start in kept):
                patches.enter_context(patch.object(block, "_call_impl", lambda *_, **__: copied(kept[start])))
            yield

    if len(starts) >= _WORTH_RESUMING:
        with contextlib.ExitStack() as hooks:
            for block in blocks:
                hooks.enter_context(block.register_forward_hook(keep))
            score()
        # Layers that share more than the stream cannot be skipped, and nor can those that fill a cache.
        with contextlib.suppress(Exception), resumed(max(starts)):
            if (score() - exact).abs().max() <= _SAME:
                return resumed
    return lambda start: contextlib.nullcontext()


def _first(output: Any) -> Any:
    return output[0] if isinstance(output, tuple | list) and output else output


def _scale(factor: float, module: nn.Module, args: Any, output: Any) -> Any:
    return (output[0] * factor, *output[1:]) if isinstance(output, tuple | list) else output * factor
