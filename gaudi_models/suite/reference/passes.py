"""The two things asked of the reference model: to choose tokens, and to score them."""

import contextlib
import copy
import inspect
from collections.abc import Iterator, Sequence
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from gaudi_models.errors import GaudiModelsError
from gaudi_models.suite.reference.spill import spilled_if_large

# A longer text runs piece by piece through transformers' own cache, since its mask and scores would not fit.
_LONGEST_WHOLE, _PIECE = 2048, 256
_TENSOR_VALUES = 2**25  # No pass makes logits, attention scores or MLP activations larger than this.


@torch.no_grad()
def greedy_tokens(model: Any, prompts: list[list[int]], steps: int) -> list[list[int]]:
    width = max(map(len, prompts))
    # Under dynamic rope, a row would depend on the longest in its batch. PEFT puts padding after a prefix.
    if (_rope_is_dynamic(model) or width > _LONGEST_WHOLE or _has_a_prefix(model)) and len(prompts) > 1:
        return [greedy_tokens(model, [prompt], steps)[0] for prompt in prompts]
    _reset_rope(model)
    if width > _LONGEST_WHOLE:
        with _cached(model, 1, width + steps) as run:
            *_, logits = run.prefill(torch.tensor(prompts), torch.arange(width)[None], 1)
            chosen = [logits.argmax(-1)]
            for position in range(width, width + steps - 1):
                chosen.append(run.feed(chosen[-1], torch.tensor([[position]]), 1).argmax(-1))
        return torch.cat(chosen, 1).tolist()
    tokens = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts])
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
    output = model.generate(
        tokens, attention_mask=mask, max_new_tokens=steps, do_sample=False, pad_token_id=0, eos_token_id=None
    )
    return output[:, width:].tolist()


def score(model: Any, prompt: list[int], tokens: list[int], shifts: Sequence[int] = (0,)) -> Tensor:
    """Returns all of `score_in_pieces` as one tensor, which suits a short row."""
    return torch.cat(list(score_in_pieces(model, prompt, tokens, shifts)), 1)


def score_in_pieces(
    model: Any, prompt: list[int], tokens: list[int], shifts: Sequence[int] = (0,), lead: int = 0
) -> Iterator[Tensor]:
    """Yields log-probabilities [shifts, some steps, V] before the prompt's last `lead` tokens and each of `tokens`.

    Rotary attention depends on distances alone, so shifting all positions leaves the exact result as it is
    and changes the rounding: each shift is another sample of what a precision costs.
    """
    text = torch.tensor([prompt + tokens[:-1]]).expand(len(shifts), -1)
    length, kept = text.shape[1], lead + len(tokens)
    positions = torch.arange(length) + torch.tensor(shifts)[:, None]
    _reset_rope(model)
    if _rope_is_dynamic(model) and length + max(shifts) > model.config.max_position_embeddings:
        pieces = _step_by_step(model, text, len(prompt), lead)
    elif length <= _LONGEST_WHOLE and (_has_a_prefix(model) or _largest_tensor(model, length, kept) <= _TENSOR_VALUES):
        pieces = _whole(model, text, positions, kept)
    else:
        pieces = _through_the_cache(model, text, positions, kept)
    return (logits.float().log_softmax(-1) for logits in pieces)


def copies_at_once(model: Any, length: int, steps: int) -> int:
    """Returns how many copies of a text may share a pass."""
    return max(1, _TENSOR_VALUES // _largest_tensor(model, length, steps))


def _largest_tensor(model: Any, length: int, steps: int) -> int:
    config = model.config
    widest = max(config.num_attention_heads * length, config.intermediate_size)
    return max(length * widest, steps * config.vocab_size)


@torch.no_grad()
def _whole(model: Any, text: Tensor, positions: Tensor, kept: int) -> Iterator[Tensor]:
    with _prefix_shifted(model, positions[:, 0].tolist()) if _has_a_prefix(model) else contextlib.nullcontext():
        mask = torch.ones_like(text)
        logits = model(text, attention_mask=mask, position_ids=positions, use_cache=False, logits_to_keep=kept).logits
    yield logits


@torch.no_grad()
def _through_the_cache(model: Any, text: Tensor, positions: Tensor, kept: int) -> Iterator[Tensor]:
    with _cached(model, *text.shape) as run:
        yield from run.prefill(text, positions, kept)


@torch.no_grad()
def _step_by_step(model: Any, text: Tensor, prompt_length: int, lead: int) -> Iterator[Tensor]:
    """Past its trained length, dynamic rope is defined by a cache: each key keeps the angles of its own step."""
    positions = torch.arange(text.shape[1]).expand_as(text)
    with _cached(model, *text.shape) as run:
        yield from run.prefill(text[:, :prompt_length], positions[:, :prompt_length], lead + 1)
        for step in range(prompt_length, text.shape[1]):
            yield run.feed(text[:, step, None], positions[:, step, None], 1)


class _CachedRun:
    """One text on its way through transformers' own cache."""

    def __init__(self, model: Any) -> None:
        self._model, self._seen = model, 0
        self._name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
        self._cache: Any = None

    def prefill(self, text: Tensor, positions: Tensor, kept: int) -> Iterator[Tensor]:
        """Yields the logits of the last `kept` positions."""
        config, length = self._model.config, text.shape[1]
        widest = max(config.num_attention_heads * length, config.vocab_size if kept > _PIECE // 2 else 0)
        size = min(_PIECE, max(1, _TENSOR_VALUES // widest))
        for start in range(0, length, size):
            end = min(start + size, length)
            wanted = min(end - start, end - (length - kept))
            with _rope_reaching(self._model, positions[:, -1:]):
                logits = self.feed(text[:, start:end], positions[:, start:end], max(1, wanted))
            if wanted > 0:
                yield logits

    def feed(self, tokens: Tensor, positions: Tensor, kept: int) -> Tensor:
        self._seen += tokens.shape[1]
        mask = torch.ones(len(tokens), self._seen, dtype=torch.int64)
        output = self._model(tokens, mask, positions, use_cache=True, logits_to_keep=kept, **{self._name: self._cache})
        self._cache = getattr(output, self._name)
        return output.logits


@contextlib.contextmanager
def _cached(model: Any, copies: int, length: int) -> Iterator[_CachedRun]:
    if _has_a_prefix(model):
        raise GaudiModelsError("PEFT takes no cache beside a prefix, and the reference needs one for so long a text")
    with spilled_if_large(model, copies * length):
        yield _CachedRun(model)


def _rope_reaching(model: Any, last: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Dynamic rope turns a whole prompt by the angles of its length, so each piece is shown the last position."""
    if not _rope_is_dynamic(model):
        return contextlib.nullcontext()
    original = model.model.rotary_emb.forward

    def forward(hidden: Tensor, position_ids: Tensor) -> tuple[Tensor, ...]:
        return tuple(each[:, :-1] for each in original(hidden, torch.cat([position_ids, last], 1)))

    return patch.object(model.model.rotary_emb, "forward", forward)


def _has_a_prefix(model: Any) -> bool:
    return hasattr(model, "prompt_encoder")


def _prefix_shifted(model: Any, shifts: Sequence[int]) -> contextlib.AbstractContextManager[Any]:
    """Virtual keys have no positions of their own, so they are turned as far as the text is moved."""
    angles = (torch.tensor(shifts)[:, None] * model.model.rotary_emb.inv_freq).repeat(1, 2)[:, None, None]
    original = model.get_prompt

    def get_prompt(*args: Any, **keywords: Any) -> Any:
        cache = original(*args, **keywords)
        for keys in (layer.keys for layer in cache.layers):
            first, second = keys.chunk(2, -1)
            keys.copy_(keys * angles.cos() + torch.cat([-second, first], -1) * angles.sin())
        return cache

    return patch.object(model, "get_prompt", get_prompt)


def _rope_is_dynamic(model: Any) -> bool:
    return model.model.rotary_emb.rope_type == "dynamic"


def _reset_rope(model: Any) -> None:
    """transformers' dynamic rope remembers the longest text that it has seen."""
    if _rope_is_dynamic(model):
        model.model.rotary_emb = type(model.model.rotary_emb)(copy.deepcopy(model.config))
