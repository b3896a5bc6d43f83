"""The two things asked of the reference model: to choose tokens, and to score them."""

import contextlib
import copy
import inspect
from collections.abc import Sequence
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from gaudi_models.errors import GaudiModelsError

# A longer text runs piece by piece through transformers' own cache, since its mask and scores would not fit.
_LONGEST_WHOLE, _PIECE = 2048, 256


@torch.no_grad()
def greedy_tokens(model: Any, prompts: list[list[int]], steps: int) -> list[list[int]]:
    width = max(map(len, prompts))
    # Under dynamic rope, a row would depend on the longest in its batch. PEFT puts padding after a prefix.
    if (_rope_is_dynamic(model) or width > _LONGEST_WHOLE or _has_a_prefix(model)) and len(prompts) > 1:
        return [greedy_tokens(model, [prompt], steps)[0] for prompt in prompts]
    _reset_rope(model)
    if width > _LONGEST_WHOLE and not _rope_is_dynamic(model):
        text, cache, chosen = torch.tensor(prompts), None, []
        for step in range(steps):
            logits, cache = _in_pieces(model, text, torch.arange(width + step)[None, -text.shape[1] :], 1, cache)
            text = logits.argmax(-1)
            chosen.append(int(text))
        return [chosen]
    tokens = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts])
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
    output = model.generate(
        tokens, attention_mask=mask, max_new_tokens=steps, do_sample=False, pad_token_id=0, eos_token_id=None
    )
    return output[:, width:].tolist()


@torch.no_grad()
def score(model: Any, prompt: list[int], tokens: list[int], shifts: Sequence[int] = (0,)) -> Tensor:
    """Log-probabilities [shifts, steps, V] before each of `tokens`, from one pass with no cache or padding.

    Rotary attention depends on distances alone, so shifting all positions leaves the exact result as it is
    and changes the rounding: each shift is another sample of what a precision costs.
    """
    text = torch.tensor([prompt + tokens[:-1]]).expand(len(shifts), -1)
    length = text.shape[1]
    if _rope_is_dynamic(model) and length + max(shifts) > model.config.max_position_embeddings:
        return _score_step_by_step(model, text, len(prompt))
    _reset_rope(model)
    positions = torch.arange(length) + torch.tensor(shifts)[:, None]
    if length > _LONGEST_WHOLE:
        return _in_pieces(model, text, positions, len(tokens))[0].float().log_softmax(-1)
    with _prefix_shifted(model, shifts) if _has_a_prefix(model) else contextlib.nullcontext():
        output = model(
            text,
            attention_mask=torch.ones_like(text),
            position_ids=positions,
            use_cache=False,
            logits_to_keep=len(tokens),
        )
    return output.logits.float().log_softmax(-1)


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


def _in_pieces(model: Any, text: Tensor, positions: Tensor, kept: int, cache: Any = None) -> tuple[Tensor, Any]:
    """The last `kept` logits, and the cache."""
    logits: list[Tensor] = []
    for piece, places in zip(text.split(_PIECE, 1), positions.split(_PIECE, 1), strict=True):
        seen = torch.ones(len(text), piece.shape[1] + (cache.get_seq_length() if cache else 0), dtype=torch.int64)
        new, cache = _through_the_cache(model, cache, kept, piece, seen, places)
        logits = [torch.cat([*logits, new], 1)[:, -kept:]]
    return logits[0], cache


def _score_step_by_step(model: Any, text: Tensor, prompt_length: int) -> Tensor:
    """Past its trained length, dynamic rope is defined by a cache: each key keeps the angles of its own step."""
    _reset_rope(model)
    cache, logits = None, []
    for part in (text[:, :prompt_length], *text[:, prompt_length:, None].unbind(1)):
        new, cache = _through_the_cache(model, cache, 1, part)
        logits.append(new)
    return torch.cat(logits, dim=1).float().log_softmax(-1)


def _through_the_cache(model: Any, cache: Any, kept: int, *inputs: Tensor) -> tuple[Tensor, Any]:
    if _has_a_prefix(model):
        raise GaudiModelsError("PEFT takes no cache beside a prefix, and the reference needs one for so long a text")
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"  # renamed in 5
    output = model(*inputs, use_cache=True, logits_to_keep=kept, **{name: cache})
    return output.logits, getattr(output, name)


def _rope_is_dynamic(model: Any) -> bool:
    return model.model.rotary_emb.rope_type == "dynamic"


def _reset_rope(model: Any) -> None:
    """transformers' dynamic rope remembers the longest text that it has seen."""
    if _rope_is_dynamic(model):
        model.model.rotary_emb = type(model.model.rotary_emb)(copy.deepcopy(model.config))
