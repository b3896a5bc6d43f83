"""Hooking a decoder by the names that its checkpoint gives its modules, so one way serves every engine.

A module that an engine lacks, or never calls, is left out of the comparison.
"""

import re
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gaudi_models.backends.base import Backend
from gaudi_models.errors import GaudiModelsError
from gaudi_models.triage.hooks import Hooks, on_host
from gaudi_models.triage.locate import operations as op
from gaudi_models.triage.locate.alignment import RequestRows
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
    "mlp.experts": "routed experts",
    "mlp.shared_expert": "shared expert",
    "mlp": "MLP output",
    "": "residual after MLP",
}


class Taps:
    def __init__(self, model: nn.Module, recorder: Recorder, hooks: Hooks) -> None:
        self._recorder, self._hooks = recorder, hooks
        self._modules = {re.sub(r"^((model|module)\.)+", "", name): module for name, module in model.named_modules()}
        self.layers = range(sum(bool(re.fullmatch(r"layers\.\d+", name)) for name in self._modules))
        if not (self.layers and "embed_tokens" in self._modules):
            raise GaudiModelsError("its model has no embed_tokens and layers, as a checkpoint names them")
        hooks.before(self._modules["embed_tokens"], lambda tokens, *_: recorder.begin(tokens))

    def module(self, layer: int, name: str) -> Any:
        return self._modules.get(f"layers.{layer}.{name}".rstrip("."))

    def before(self, layer: int, name: str, see: Callable[..., object]) -> None:
        if (module := self.module(layer, name)) is not None:
            self._hooks.before(module, see)

    def after(self, layer: int, name: str, see: Callable[[Tensor], Tensor | None]) -> None:
        if (module := self.module(layer, name)) is not None:
            self._hooks.after(module, see)

    def note_input(self, layer: int, name: str, point: Point) -> None:
        self.before(layer, name, lambda x, *_, **__: self._recorder.note(point, x))

    def note_everything(self) -> None:
        note = self._recorder.note
        self.note_input(0, "input_layernorm", Point(-1, op.EMBEDDING))  # where every engine has scaled it
        for layer in self.layers:
            for name, operation in _INPUTS.items():
                self.note_input(layer, name, Point(layer, operation))
            for name, operation in _OUTPUTS.items():
                self.after(layer, name, partial(note, Point(layer, operation)))
            if self.module(layer, "mlp.experts") is not None:
                self._note_routing(layer)
        for name, operation in (("norm", op.FINAL_NORM), ("lm_head", op.HEAD)):
            if name in self._modules:
                self._hooks.after(self._modules[name], partial(note, Point(len(self.layers), operation)))

    def note_own_routers(self) -> None:
        """Where an engine calls its router as a module, what that gave replaces what was computed for it."""
        for layer in self.layers:
            self.after(layer, "mlp.gate", partial(self._recorder.note, Point(layer, op.ROUTER)))

    def note_our_attention(self, backend: Backend, rows: RequestRows) -> None:
        """What only our engine shows: the rotated queries and keys, and what it read from the cache."""
        note, current = self._recorder.note, [0]

        def see(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> None:
            layer, decodes = current[0], k.shape[2] > q.shape[2]
            note(Point(layer, op.ROTATED_QUERIES), _by_token(q))
            if not decodes:
                note(Point(layer, op.ROTATED_KEYS), _by_token(k))
                return
            for operation, cached in ((op.CACHED_KEYS, _by_token(k)), (op.CACHED_VALUES, _by_token(v))):
                means = 0 * cached.sum(1, keepdim=True)  # NaN if any slot holds one, since a mask will not hide that
                for span in self._recorder.spans:
                    means[span.batch] += cached[span.batch, rows.padding[span.row] :][: span.positions.stop].mean(0)
                note(Point(layer, operation), means)

        for layer in self.layers:
            self.before(layer, "self_attn", lambda *_, layer=layer: current.__setitem__(0, layer))
        self._hooks.before_attention(backend, see)

    def note_reference_attention(self) -> None:
        """The same points, from transformers' own projections and its own rotation."""
        for layer in self.layers:
            self._note_rotation(layer)

    def _note_rotation(self, layer: int) -> None:
        attention, note = self.module(layer, "self_attn"), self._recorder.note
        rotate = sys.modules[type(attention).__module__].apply_rotary_pos_emb
        seen: dict[str, Any] = {}
        history: dict[str, list[Tensor]] = {op.CACHED_KEYS: [], op.CACHED_VALUES: []}

        def heads(x: Tensor) -> Tensor:
            return x.unflatten(2, (-1, attention.head_dim)).transpose(1, 2)

        def see(v: Tensor) -> None:
            # Copies have their positions shifted, so all are turned by the first copy's angles.
            q, k = rotate(heads(seen["q_proj"]), heads(seen["k_proj"]), *(each[:1] for each in seen["angles"]))
            note(Point(layer, op.ROTATED_QUERIES), _by_token(q))
            note(Point(layer, op.ROTATED_KEYS), _by_token(k))
            for operation, new in ((op.CACHED_KEYS, _by_token(k)), (op.CACHED_VALUES, on_host(v))):
                history[operation].append(new)
                sums = torch.cat(history[operation], 1).cumsum(1)
                note(Point(layer, operation), (sums / torch.arange(1, sums.shape[1] + 1)[:, None])[:, -new.shape[1] :])

        self.before(layer, "self_attn", lambda *_, **given: seen.update(angles=given["position_embeddings"]))
        for name in ("q_proj", "k_proj"):
            self.after(layer, f"self_attn.{name}", partial(seen.__setitem__, name))
        self.after(layer, "self_attn.v_proj", see)
        self.after(layer, "self_attn", lambda _: seen.clear())

    def _note_routing(self, layer: int) -> None:
        note, gate = self._recorder.note, self.module(layer, "mlp.gate")

        def see_router(x: Tensor) -> None:
            note(Point(layer, op.ROUTER), on_host(x) @ on_host(gate.weight).T)

        def see_experts(tokens: Tensor, chosen: Tensor, weights: Tensor, *_: Any) -> None:
            dense = torch.zeros(len(chosen), len(gate.weight))
            note(Point(layer, op.ROUTING), dense.scatter(1, chosen.cpu().long(), on_host(weights)))

        self.after(layer, "post_attention_layernorm", see_router)
        self.before(layer, "mlp.experts", see_experts)


def _by_token(states: Tensor) -> Tensor:
    """[B, H, T, D] to [B, T, H * D], on the host."""
    return on_host(states).transpose(1, 2).flatten(2)
