"""Calling any of transformers' causal LMs, with only the arguments that it takes."""

import contextlib
import inspect
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor

from gaudi_models.errors import GaudiModelsError

_CACHES = ("cache", "past_key_values", "cache_params", "state")
_DITHERED = 1 / 12  # Moving this share of the values by one step errs as much as rounding all of them.


class Span(NamedTuple):
    """The tokens of the pass that is running."""

    copies: int
    start: int
    end: int
    reading: int  # It tells apart passes that read the same tokens differently.


running: ContextVar[Span | None] = ContextVar("running", default=None)


def has_a_prefix(model: Any) -> bool:
    return hasattr(model, "prompt_encoder")


def whole(model: Any, text: Tensor, kept: int, shifts: Tensor | None = None, reading: int = 0) -> Tensor:
    """Returns the logits of the last `kept` tokens of `text` [copies, length]. `shifts` [copies, 1] move positions."""
    is_turned = shifts is not None and has_a_prefix(model)
    with _prefix_shifted(model, shifts) if is_turned else contextlib.nullcontext():
        span = Span(len(text), 0, text.shape[1], reading)
        output = _call(model, text, span, kept, shifts, attention_mask=torch.ones_like(text), use_cache=False)
    return output.logits[:, -kept:]


class CachedRun:
    """One text on its way through transformers' own cache."""

    def __init__(self, model: Any, shifts: Tensor | None = None, reading: int = 0) -> None:
        self._model, self._shifts, self._reading, self._seen = model, shifts, reading, 0
        self._takes = inspect.signature(model.forward).parameters
        self._name = next((name for name in _CACHES if name in self._takes), "past_key_values")
        self._cache: Any = None

    def feed(self, tokens: Tensor, kept: int) -> Tensor:
        """Returns the logits of the last `kept` of these further tokens."""
        span = Span(len(tokens), self._seen, self._seen + tokens.shape[1], self._reading)
        arguments = {self._name: self._cache, "use_cache": True}
        if self._name == "past_key_values":  # A purely recurrent model has no earlier tokens to mask.
            arguments["attention_mask"] = torch.ones(len(tokens), span.end, dtype=torch.int64)
        if "cache_position" in self._takes:
            arguments["cache_position"] = torch.arange(span.start, span.end)
        output = _call(self._model, tokens, span, kept, self._shifts, **arguments)
        self._cache, self._seen = getattr(output, self._name), span.end
        return output.logits[:, -kept:]


@torch.no_grad()
def _call(model: Any, tokens: Tensor, span: Span, kept: int, shifts: Tensor | None, **arguments: Any) -> Any:
    require_positions(model, span.end)
    if shifts is not None:  # Otherwise the model numbers the positions, since not all start at 0.
        arguments["position_ids"] = torch.arange(span.start, span.end) + shifts
    inner = model.get_base_model() if has_a_prefix(model) else model
    if "logits_to_keep" in inspect.signature(inner.forward).parameters:
        arguments["logits_to_keep"] = kept
    before = running.set(span)
    try:
        return model(input_ids=tokens, **arguments)
    finally:
        running.reset(before)


def require_positions(model: Any, length: int) -> None:
    if (limit := getattr(model, "max_positions", None)) and length > limit:
        raise GaudiModelsError(
            f"a prompt and its answer need {length:,} positions, and this model has only {limit:,}; "
            "shorten the prompt, or ask for fewer new tokens"
        )


@contextlib.contextmanager
def dithered(model: Any, samples: Sequence[int]) -> Iterator[None]:
    """Rounds the embeddings once more, in another way for each copy whose sample is not 0.

    That costs as much as one of the model's many roundings, and makes all the later ones fall differently.
    """
    generator = torch.Generator().manual_seed(sum(samples))

    def dither(_: Any, __: Any, embedded: Tensor) -> Tensor:
        if len(embedded) != len(samples):
            return embedded
        draws = torch.rand(embedded.shape, generator=generator)
        draws[torch.tensor(samples) == 0] = 1
        towards = torch.where(draws < _DITHERED / 2, torch.inf, -torch.inf).to(embedded.dtype)
        return torch.where(draws < _DITHERED, embedded.nextafter(towards), embedded)

    with model.get_input_embeddings().register_forward_hook(dither) if any(samples) else contextlib.nullcontext():
        yield


def _prefix_shifted(model: Any, shifts: Any) -> contextlib.AbstractContextManager[Any]:
    """Virtual keys have no positions of their own, so they are turned as far as the text is moved."""
    angles = (shifts * model.model.rotary_emb.inv_freq).repeat(1, 2)[:, None, None]
    original = model.get_prompt

    def get_prompt(*args: Any, **keywords: Any) -> Any:
        cache = original(*args, **keywords)
        for keys in (layer.keys for layer in cache.layers):
            first, second = keys.chunk(2, -1)
            keys.copy_(keys * angles.cos() + torch.cat([-second, first], -1) * angles.sin())
        return cache

    return patch.object(model, "get_prompt", get_prompt)
