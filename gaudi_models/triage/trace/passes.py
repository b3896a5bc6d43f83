"""Tracing the passes of one request through our decoder."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gaudi_models.base.request import Request
from gaudi_models.runtime.backends.attention import Scoring, Visibility
from gaudi_models.runtime.cache import KVCache
from gaudi_models.runtime.generation.generator import Generator
from gaudi_models.runtime.layers.basic import RMSNorm
from gaudi_models.runtime.layers.step import StepInputs
from gaudi_models.triage.hooks import Hooks
from gaudi_models.triage.trace.measures import describe, largest_score, mask_in_words
from gaudi_models.triage.trace.record import AttentionFacts, LayerTrace, Norm, PassTrace, TensorStats


def trace_passes(generator: Generator, request: Request, show: Callable[[PassTrace], None]) -> list[PassTrace]:
    """`show` gets each pass as it ends."""
    watcher = _Watcher(generator)

    def finish(logits: Tensor, chosen: Tensor) -> Tensor:
        show(watcher.finish(logits))
        return chosen

    with Hooks() as hooks:
        hooks.skip_rereading(generator.runner)
        watcher.attach(hooks)
        generator.generate(request, finish)
    return watcher.passes


class _Watcher:
    def __init__(self, generator: Generator) -> None:
        self._model = generator.model
        self.passes: list[PassTrace] = []
        self._layers: list[LayerTrace] = []
        self._tensors: list[TensorStats] = []  # since the last layer ended

    def attach(self, hooks: Hooks) -> None:
        model = self._model
        hooks.before(model, self._begin)
        hooks.after(model.embed_tokens, self._note_embedding)
        for layer in model.layers.children():
            core = layer.get_submodule("self_attn.core")
            hooks.before(core, partial(self._note_attention, core))
            hooks.after(layer.get_submodule("self_attn"), partial(self._note, "attention output"))
            hooks.after(layer.get_submodule("mlp"), partial(self._note, "MLP output"))
            hooks.after(layer, partial(self._end_layer, layer))
        hooks.after(model.norm, partial(self._note, "final norm"))

    def finish(self, logits: Tensor) -> PassTrace:
        name = f"decode step {len(self.passes)}" if self.passes else "prefill"
        head, norm = [*self._tensors, describe("logits", logits)], _norm("norm", self._model.norm)
        self.passes.append(PassTrace(name, self._token_ids, self._embedding, self._layers, norm, head))
        self._layers, self._tensors = [], []
        return self.passes[-1]

    def _begin(self, inputs: StepInputs, backend: Any, cache: KVCache | None, span: int | None, run: Any) -> None:
        tokens, padding, last = (tensor.cpu() for tensor in inputs)
        slots = torch.arange(tokens.shape[1]) if span is None else last
        self._real = (slots >= padding[:, None]) & (slots <= last)  # [B, T]
        self._token_ids = [row[real].tolist() for row, real in zip(tokens, self._real, strict=True)]
        self._cache = (int(last) + 1, cache.capacity) if cache else (0, 0)

    def _note(self, name: str, tensor: Tensor) -> None:
        trimmed = tensor.shape[:2] != self._real.shape
        self._tensors.append(describe(name, tensor, None if trimmed else self._real))

    def _note_embedding(self, tensor: Tensor) -> None:
        self._embedding = describe("embedding", tensor, self._real)

    def _note_attention(
        self, core: Any, q: Tensor, k: Tensor, v: Tensor, visibility: Visibility, scoring: Scoring, *_: Any
    ) -> None:
        if core.cache_dtype:  # FP8 keys stand for that many times their values
            scoring = scoring._replace(scale=scoring.scale * core.keys.scale.item())
        score = largest_score(q, k, visibility, scoring, self._real)
        self._attention = AttentionFacts(mask_in_words(visibility, self._real), *self._cache, score)

    def _end_layer(self, layer: Any, hidden: Tensor) -> None:
        self._note("hidden states", hidden)
        norms = [_norm(name, each) for name, each in layer.named_modules() if isinstance(each, RMSNorm)]
        self._layers.append(LayerTrace(norms, self._attention, self._tensors))
        self._tensors = []


def _norm(name: str, norm: RMSNorm) -> Norm:
    return Norm(describe(name, norm.weight), norm.eps)
