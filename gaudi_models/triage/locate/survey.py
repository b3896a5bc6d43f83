"""Learning from the reference where its layers are, and which of their tensors can be compared token by token.

A shape does not say which axis holds the tokens, nor whether they are in order. So the reference runs one text twice,
in batches of unlike size and length, and a tensor counts only if some reading of it gives the same values both times.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from gaudi_models.errors import GaudiModelsError
from gaudi_models.suite.reference.forward import whole
from gaudi_models.suite.reference.rope import reset_rope
from gaudi_models.suite.reference.traits import traits_of
from gaudi_models.triage.hooks import Hooks, on_host
from gaudi_models.triage.locate.edges import Edges, lists_of
from gaudi_models.triage.locate.sites import ENTER, TOKEN_AXES, UNREADABLE, Event, Site, Survey, by_token

_LONG, _SHORT = (2, 13), (3, 11)  # [B, T], in primes so that few other sizes match by chance
_SHIFT = 3
_ALIKE = 1e-3  # as a share of the tensor's size
_ALIKE_IN_FP8 = 0.25

_Seen = dict[tuple[Event, str], list[Tensor]]


def survey(tokens: list[int], model: Any) -> Survey:
    """The text is made of `tokens`, which may be few."""
    rows, length = _SHORT[0], _LONG[1]
    text = torch.tensor([[tokens[(row + at) % len(tokens)] for at in range(length)] for row in range(rows)])
    reset_rope(model)
    (name, stack), traits = _stack(model, text), traits_of(model)
    # A tensor that a shift changes, such as a rotated key, would get a huge noise and never depart.
    shifts = torch.full((rows, 1), _SHIFT) if traits.shifts else None
    long, short = _run(model, stack, text[: _LONG[0]], None), _run(model, stack, text[:, : _SHORT[1]], shifts)
    tolerance = _ALIKE_IN_FP8 if traits.rounds_to_fp8 else _ALIKE
    sites = []
    for (event, tensor), calls in long.items():
        others = short.get((event, tensor), [])
        once = len(calls) == len(others) == 1
        axis, width = _reading(calls[0], others[0], tolerance) if once else (UNREADABLE, 0)
        # An input that cannot be read is listed, since the module is then not known to get the right ones.
        if axis != UNREADABLE or (event.kind == ENTER and event.module):
            sites.append(Site(event, tensor, axis, width))
    routed = [
        Event(index, inner, ENTER)
        for index, layer in enumerate(stack)
        for inner, module in layer.named_modules()
        if any("expert" in child or child == "router" for child, _ in module.named_children())
    ]
    return Survey(name, len(stack), sites, routed)


def _stack(model: Any, text: Tensor) -> tuple[str, nn.ModuleList]:
    """Returns the largest list of modules that a text runs through, so never a vision tower."""
    lists, called = lists_of(model), {}
    with Hooks() as hooks:
        for name, each in lists.items():
            size = sum(parameter.numel() for parameter in each.parameters())
            hooks.before(each[0], lambda *_, _name=name, _size=size, **__: called.update({_name: _size}))
        whole(model, text[:1], 1)
    if not called:
        raise GaudiModelsError("transformers' model keeps its layers in no list")
    name = max(called, key=called.__getitem__)
    return name, lists[name]


def _run(model: Any, stack: nn.ModuleList, text: Tensor, shifts: Tensor | None) -> _Seen:
    seen: _Seen = defaultdict(list)
    with Hooks() as hooks:
        Edges(model, stack, hooks, lambda event, name, x: seen[event, name].append(on_host(x)), lambda *_: None)
        whole(model, text, text.shape[1], shifts)
    return seen


def _reading(long: Tensor, short: Tensor, tolerance: float) -> tuple[int, int]:
    """Returns the axis that holds the tokens, and the number of values for each."""
    for axis in TOKEN_AXES:
        first, second = by_token(long, axis, _LONG), by_token(short, axis, _SHORT)
        if first is not None and second is not None and first.shape[2] == second.shape[2]:
            first, second = first[:, : _SHORT[1]], second[: _LONG[0]]
            if (second - first).norm() <= tolerance * first.norm():
                return axis, first.shape[2]
    return UNREADABLE, 0
