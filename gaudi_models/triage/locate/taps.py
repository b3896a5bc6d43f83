"""Hooking a decoder by the names that its checkpoint gives its modules, so one way serves every engine.

A module that an engine lacks, or never calls, is left out of the comparison.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gaudi_models.triage.hooks import Hooks, on_host
from gaudi_models.triage.locate import operations as op
from gaudi_models.triage.locate.operations import Point
from gaudi_models.triage.locate.recorder import Recorder

_INPUTS = {
    "self_attn.o_proj": op.ATTENTION,
    "post_attention_layernorm": "residual after attention",
    "mlp.down_proj": "activation",
}
_OUTPUTS = {
    "input_layernorm": "input norm",
    "self_attn.q_proj": op.Q_PROJ,
    "self_attn.k_proj": op.K_PROJ,
    "self_attn.v_proj": op.V_PROJ,
    "self_attn": "o_proj",
    "post_attention_layernorm": "post-attention norm",
    "mlp.gate_proj": "gate_proj",
    "mlp.up_proj": "up_proj",
    "mlp.experts": op.ROUTED_EXPERTS,
    "mlp.shared_expert": "shared expert",
    "mlp": "MLP output",
    "": "residual after MLP",
}
# With norms after the blocks as well, `post_attention_layernorm` is one of those, and another comes before the MLP.
_BEFORE_MLP = "pre_feedforward_layernorm"
_AFTER_BLOCKS = {"post_attention_layernorm": "norm of o_proj", "post_feedforward_layernorm": "norm of the MLP output"}


def has_usual_names(model: nn.Module) -> bool:
    return by_name(model).keys() >= {"embed_tokens", "layers.0.input_layernorm", "layers.0.self_attn"}


def by_name(model: nn.Module) -> dict[str, nn.Module]:
    return {re.sub(r"^((model|module)\.)+", "", name): module for name, module in model.named_modules()}


class Taps:
    def __init__(self, model: nn.Module, recorder: Recorder, hooks: Hooks) -> None:
        self.recorder, self.hooks = recorder, hooks
        self._modules = by_name(model)
        self.layers = range(sum(bool(re.fullmatch(r"layers\.\d+", name)) for name in self._modules))
        hooks.before(self._modules["embed_tokens"], lambda tokens, *_: recorder.begin(tokens))

    def module(self, layer: int, name: str) -> Any:
        return self._modules.get(f"layers.{layer}.{name}".rstrip("."))

    def before(self, layer: int, name: str, see: Callable[..., object]) -> None:
        if (module := self.module(layer, name)) is not None:
            self.hooks.before(module, see)

    def after(self, layer: int, name: str, see: Callable[[Tensor], Tensor | None]) -> None:
        if (module := self.module(layer, name)) is not None:
            self.hooks.after(module, see)

    def note_input(self, layer: int, name: str, point: Point) -> None:
        self.before(layer, name, lambda x, *_, **__: self.recorder.note(point, x))

    def note_everything(self) -> None:
        note = self.recorder.note
        self.note_input(0, "input_layernorm", Point(-1, op.EMBEDDING))  # where every engine has scaled it
        for layer in self.layers:
            sandwiched = self.module(layer, _BEFORE_MLP) is not None
            moved = {"post_attention_layernorm": _BEFORE_MLP} if sandwiched else {}
            for name, operation in _INPUTS.items():
                self.note_input(layer, moved.get(name, name), Point(layer, operation))
            for name, operation in _OUTPUTS.items():
                self.after(layer, moved.get(name, name), partial(note, Point(layer, operation)))
            for name, operation in _AFTER_BLOCKS.items() if sandwiched else ():
                self.after(layer, name, partial(note, Point(layer, operation)))
            for name in (op.Q_NORM, op.K_NORM):
                self.after(layer, f"self_attn.{name}", partial(self._note_heads, Point(layer, name)))
            if self.module(layer, "mlp.experts") is not None:
                self._note_routing(layer)
        for name, operation in (("norm", op.FINAL_NORM), ("lm_head", op.HEAD)):
            if name in self._modules:
                self.hooks.after(self._modules[name], partial(note, Point(len(self.layers), operation)))

    def note_own_routers(self) -> None:
        """Where an engine calls its router as a module, what that gave replaces what was computed for it."""
        for layer in self.layers:
            self.after(layer, "mlp.gate", partial(self.recorder.note, Point(layer, op.ROUTER)))

    def _note_heads(self, point: Point, states: Tensor) -> None:
        self.recorder.note(point, states.flatten(2))

    def _note_routing(self, layer: int) -> None:
        note, gate = self.recorder.note, self.module(layer, "mlp.gate")

        def see_router(x: Tensor) -> None:
            note(Point(layer, op.ROUTER), on_host(x) @ on_host(gate.weight).T)

        def see_experts(tokens: Tensor, chosen: Tensor, weights: Tensor, *_: Any) -> None:
            dense = torch.zeros(len(chosen), len(gate.weight))
            note(Point(layer, op.ROUTING), dense.scatter(1, chosen.cpu().long(), on_host(weights)))

        self.after(layer, "post_attention_layernorm", see_router)
        self.before(layer, "mlp.experts", see_experts)
