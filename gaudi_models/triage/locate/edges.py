"""Hooking every module in a model's layers, whatever the modules are called and whatever they do."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from gaudi_models.errors import GaudiModelsError
from gaudi_models.triage.hooks import Hooks
from gaudi_models.triage.locate.sites import BEST, CHOOSE, ENTER, HEAD, LEAVE, SCORES, Event

See = Callable[[Event, str, Tensor], None]
# Gets the event and the experts that were chosen, and may return others.
Steer = Callable[[Event, Tensor], Tensor | None]


class Edges:
    """Shows each tensor that enters or leaves a module, and each router's scores."""

    def __init__(self, model: nn.Module, stack: nn.ModuleList, hooks: Hooks, see: See, steer: Steer) -> None:
        self._hooks, self._see, self._steer = hooks, see, steer
        self._running: list[tuple[int, str]] = []  # by depth: a layer and a module
        self._choices: Counter[tuple[int, str]] = Counter()
        for index, layer in enumerate(stack):
            for name, module in layer.named_modules():
                if ".experts." not in f".{name}":  # An expert gets only some tokens, in an order of its own.
                    self._hook(index, name, module)
        if (head := _embedding(model, "get_output_embeddings", HEAD)) is not None:
            self._hook(len(stack), HEAD, head, outermost=True)
        hooks.on_topk(self._choose)

    def _hook(self, layer: int, name: str, module: nn.Module, outermost: bool = False) -> None:
        def enter(module: nn.Module, args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
            # Layers may share a module, which then belongs to the one that is running.
            if outermost or not name or (self._running and self._running[0][0] == layer):
                self._running.append((layer, name))
                self._choices[layer, name] = 0
                self._show(Event(layer, name, ENTER), _arguments(args, keywords))

        def leave(module: nn.Module, args: Any, result: Any) -> None:
            if self._running[-1:] == [(layer, name)]:
                self._running.pop()
                self._show(Event(layer, name, LEAVE), _results(result, whole_layer=not name))

        # It goes first, since the reference's own hooks may round what a module gets.
        self._hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True, prepend=True))
        self._hooks.enter_context(module.register_forward_hook(leave))

    def _show(self, event: Event, values: Mapping[str, Any]) -> None:
        for name, tensor in _comparable(values):
            self._see(event, name, tensor)

    def _choose(self, scores: Tensor, chosen: Tensor) -> Tensor | None:
        if not (self._running and scores.is_floating_point()):
            return None
        place = self._running[-1]
        event = Event(*place, f"{CHOOSE}{self._choices[place]}")
        self._choices[place] += 1
        # The best scores hardly depend on how a near tie falls, and a wrong choice changes them.
        for name, tensor in ((SCORES, scores), (BEST, scores.gather(-1, chosen).sort().values)):
            self._see(event, name, tensor.masked_fill(tensor <= torch.finfo(tensor.dtype).min / 2, 0))
        return self._steer(event, chosen)


def on_each_pass(model: nn.Module, stack: nn.ModuleList, hooks: Hooks, begin: Callable[[Tensor], None]) -> None:
    """`begin` gets the tokens [B, T]. A multimodal model may embed more, so the first since the last pass count."""
    if (embedding := _embedding(model, "get_input_embeddings", "embed_tokens")) is None:
        raise GaudiModelsError("its model has neither get_input_embeddings nor embed_tokens")
    embedded: list[Tensor] = []

    def note(*args: Any, **keywords: Any) -> None:
        embedded.extend(each for each in (*args, *keywords.values()) if isinstance(each, Tensor) and each.dim() == 2)

    def start(*_: Any) -> None:
        if embedded:
            begin(embedded[0])
        embedded.clear()

    hooks.before(embedding, note)
    hooks.enter_context(stack[0].register_forward_pre_hook(start, prepend=True))


def lists_of(model: nn.Module) -> dict[str, nn.ModuleList]:
    """Returns the lists that may be the stack of layers."""
    return {name: each for name, each in model.named_modules() if isinstance(each, nn.ModuleList) and len(each)}


def _embedding(model: nn.Module, getter: str, usual_name: str) -> nn.Module | None:
    try:
        found = getattr(model, getter)()
    except (AttributeError, NotImplementedError):
        found = None
    named = (module for name, module in model.named_modules() if name.rpartition(".")[2] == usual_name)
    return found if isinstance(found, nn.Module) else next(named, None)


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _arguments(args: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
    """The hidden states get one name, whether they come by position or by keyword."""
    values = {str(position): each for position, each in enumerate(args)} | keywords
    floats = [name for name, each in values.items() if _is_float(each)]
    first = "hidden_states" if "hidden_states" in floats else next(iter(floats), None)
    return {"x" if name == first else name: each for name, each in values.items()}


def _results(result: Any, whole_layer: bool) -> dict[str, Any]:
    """Releases differ in what a router returns, so a name holds the count, and unlike results never meet."""
    values = list(result.values() if isinstance(result, Mapping) else result if type(result) is tuple else [result])
    values = values[:1] if whole_layer else values
    return {f"{position}of{len(values)}": each for position, each in enumerate(values)}


def _comparable(values: Mapping[str, Any]) -> Iterator[tuple[str, Tensor]]:
    """Yields the tensors of floats. Weights that come with their experts' indices are put in the experts' order."""
    indices = [
        each for each in values.values() if isinstance(each, Tensor) and each.dtype in (torch.int32, torch.int64)
    ]
    for name, tensor in filter(lambda item: _is_float(item[1]), values.items()):
        if (chosen := next((each for each in indices if each.shape == tensor.shape), None)) is None:
            yield name, tensor
        else:
            experts, order = chosen.sort()
            yield f"{name}:experts", experts + 1.0
            yield f"{name}:weights", tensor.gather(-1, order)
