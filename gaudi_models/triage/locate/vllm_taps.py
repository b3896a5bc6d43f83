"""Hooks inside a worker of vLLM, whose layers fuse some projections and carry the residual beside their result."""

import json
import os
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gaudi_models.base.records import from_plain
from gaudi_models.triage.hooks import Hooks, on_host
from gaudi_models.triage.locate import operations as op
from gaudi_models.triage.locate.alignment import Span
from gaudi_models.triage.locate.operations import Point
from gaudi_models.triage.locate.recorder import Recorder
from gaudi_models.triage.locate.taps import by_name, has_usual_names
from gaudi_models.triage.locate.watch import WATCH_VARIABLE, Watch


class ServedRow:
    """A server's pass holds pieces of many requests. The watched one is known by its tokens at their positions."""

    def __init__(self, text: Sequence[int]) -> None:
        self._text = text
        self.positions: list[int] = []  # of the next pass

    def follow(self, tokens: list[list[int]]) -> list[Span]:
        [slots], places = tokens, self.positions
        starts = [slot for slot, place in enumerate(places) if not slot or place != places[slot - 1] + 1]
        spans = [
            Span(0, 0, range(places[start], places[start] + end - start), start, end - start)
            for start, end in zip(starts, [*starts[1:], len(slots)], strict=True)
            if places[start] >= 0 and slots[start:end] == self._text[places[start] : places[start] + end - start]
        ]
        # A neighbour may decode the same token at the same position, and then neither is known to be ours.
        return spans if len(spans) == 1 else []


class VllmTaps:
    def __init__(self, model: nn.Module, watch: Watch) -> None:
        self._modules, self._hooks, self._row = by_name(model), Hooks(), ServedRow(watch.text)
        self._recorder = Recorder(self._row, {0: set(watch.kept[0])})
        self._path = watch.path(torch.distributed.get_rank())
        self._tokens = torch.empty(0)
        layers = len(self._modules["layers"])  # type: ignore[arg-type]
        self._hooks.before(self._modules["embed_tokens"], lambda tokens: setattr(self, "_tokens", tokens))
        self._hooks.before(self._modules["layers.0"], self._begin)
        for layer in range(layers):
            self._in_attention(layer)
            self._around_the_mlp(layer)
        self._hooks.after(self._modules["norm"], partial(self._end, Point(layers, op.FINAL_NORM)))

    def _begin(self, positions: Tensor, hidden_states: Tensor, *_: Any, **__: Any) -> None:
        self._row.positions = positions.flatten().tolist()
        self._recorder.begin(self._tokens.reshape(1, -1))
        self._note(Point(-1, op.EMBEDDING), hidden_states)

    def _end(self, point: Point, states: Tensor) -> None:
        self._note(point, states)
        if self._recorder.spans:
            self._recorder.save(self._path)

    def _note(self, point: Point, tensor: Tensor) -> None:
        if self._recorder.spans:
            self._recorder.note(point, tensor.reshape(self._recorder.shape[1], -1))

    def _see(self, layer: int, name: str, read: Any) -> None:
        """`read` gets a module's arguments and its results, and returns tensors by operation."""

        def hook(module: nn.Module, args: tuple[Any, ...], result: Any) -> None:
            if self._recorder.spans:
                for operation, tensor in read(args, result if isinstance(result, tuple) else (result,)).items():
                    self._note(Point(layer, operation), tensor)

        if (module := self._modules.get(f"layers.{layer}.{name}".rstrip("."))) is not None:
            self._hooks.enter_context(module.register_forward_hook(hook))

    def _result(self, layer: int, name: str, *operations: str) -> None:
        self._see(layer, name, lambda _, results: dict(zip(operations, results, strict=False)))

    def _in_attention(self, layer: int) -> None:
        attention: Any = self._modules[f"layers.{layer}.self_attn"]
        widths, projections = [attention.q_size, *[attention.kv_size] * 2], (op.Q_PROJ, op.K_PROJ, op.V_PROJ)
        self._result(layer, "input_layernorm", "input norm")
        self._see(
            layer, "self_attn.qkv_proj", lambda _, out: dict(zip(projections, out[0].split(widths, -1), strict=True))
        )
        for name in (op.Q_NORM, op.K_NORM):
            self._result(layer, f"self_attn.{name}", name)
        self._see(layer, "self_attn.attn", lambda args, _: {op.ROTATED_QUERIES: args[0], op.ROTATED_KEYS: args[1]})
        self._see(layer, "self_attn.o_proj", lambda args, out: {op.ATTENTION: args[0], "o_proj": out[0]})

    def _around_the_mlp(self, layer: int) -> None:
        norm = "post_attention_layernorm"
        if f"layers.{layer}.pre_feedforward_layernorm" in self._modules:
            self._result(layer, norm, "norm of o_proj")
            self._result(layer, "post_feedforward_layernorm", "norm of the MLP output")
            norm = "pre_feedforward_layernorm"
        self._result(layer, norm, "post-attention norm", "residual after attention")
        mlp = "mlp" if f"layers.{layer}.mlp" in self._modules else "block_sparse_moe"
        if (gate := self._modules.get(f"layers.{layer}.{mlp}.gate")) is not None:
            weight: Any = gate.weight
            self._see(layer, norm, lambda _, out: {op.ROUTER: on_host(out[0]) @ on_host(weight).T})
        halves = "gate_proj", "up_proj"
        self._see(layer, f"{mlp}.gate_up_proj", lambda _, out: dict(zip(halves, out[0].chunk(2, -1), strict=True)))
        self._see(layer, f"{mlp}.down_proj", lambda args, _: {"activation": args[0]})
        self._result(layer, mlp, "MLP output")
        self._see(layer, "", lambda _, out: {"residual after MLP": out[0].reshape(out[1].shape) + out[1]})


class Extension:
    """vLLM imports this module in each worker to mix this class in, and that sets the hooks."""


def _tap_the_first_model() -> None:
    def see(module: nn.Module, args: Any) -> None:
        if hasattr(module, "compute_logits") and has_usual_names(module):
            waiting.remove()
            VllmTaps(module, from_plain(Watch, json.loads(os.environ[WATCH_VARIABLE])))

    waiting = nn.modules.module.register_module_forward_pre_hook(see)


if WATCH_VARIABLE in os.environ:
    _tap_the_first_model()
