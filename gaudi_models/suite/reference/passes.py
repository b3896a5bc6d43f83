"""The two things asked of the reference model: to choose tokens, and to score them."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from gaudi_models.errors import GaudiModelsError
from gaudi_models.inputs.architecture import largest_setting, quietly
from gaudi_models.suite.reference.forward import CachedRun, dithered, has_a_prefix, require_positions, whole
from gaudi_models.suite.reference.rope import is_dynamic, reset_rope, rope_reaching, rope_threshold
from gaudi_models.suite.reference.spill import spilled_if_large
from gaudi_models.suite.reference.traits import traits_of

# A longer text runs piece by piece through transformers' own cache, since its mask and scores would not fit.
_LONGEST_WHOLE, _PIECE = 2048, 256
_TENSOR_VALUES = 2**25  # No pass makes logits, attention scores or MLP activations larger than this.
_TIE = 1e-3  # in log-probability


def greedy_tokens(model: Any, prompts: list[list[int]], steps: int) -> list[list[int]]:
    width, traits, threshold = max(map(len, prompts)), traits_of(model), rope_threshold(model)
    require_positions(model, width + steps - 1)
    # Past a rope's threshold, a row would depend on the longest in its batch. PEFT puts padding after a prefix.
    is_apart = width > _LONGEST_WHOLE or has_a_prefix(model) or (threshold and width + steps > threshold)
    if len(prompts) == 1 or is_apart or not traits.generates:
        return [_greedy_alone(model, prompt, steps) for prompt in prompts]
    try:
        texts = _generated(model, prompts, steps)
    except Exception:  # Not every model takes padding.
        return [_greedy_alone(model, prompt, steps) for prompt in prompts]
    return [
        text if traits.rounds_to_fp8 or _is_greedy(model, prompt, text) else _greedy_alone(model, prompt, steps)
        for prompt, text in zip(prompts, texts, strict=True)
    ]


def _is_greedy(model: Any, prompt: list[int], tokens: list[int]) -> bool:
    """Padding changes the results of some models, which shows when the row is scored alone."""
    steps = (step for [piece] in score_in_pieces(model, prompt, tokens) for step in piece)
    return all(step[token] >= step.max() - _TIE for step, token in zip(steps, tokens, strict=True))


def _greedy_alone(model: Any, prompt: list[int], steps: int) -> list[int]:
    traits, threshold, text = traits_of(model), rope_threshold(model), list(prompt)
    if threshold and not is_dynamic(model) and len(prompt) <= threshold < len(prompt) + steps - 1:
        text += _greedy_alone(model, prompt, threshold + 1 - len(prompt))  # LongRoPE then reads the text anew.
        text += _greedy_alone(model, text, len(prompt) + steps - len(text))
    elif len(prompt) > _LONGEST_WHOLE and _runs_in_pieces(model) and traits.steps:
        reset_rope(model)
        with spilled_if_large(model):
            *_, logits = _prefill(model, run := CachedRun(model), torch.tensor([prompt]), 1)
            text.append(int(logits.argmax()))
            for _ in range(steps - 1):
                text.append(int(run.feed(torch.tensor([text[-1:]]), 1).argmax()))
    elif traits.generates:
        return _generated(model, [prompt], steps)[0]
    else:
        for _ in range(steps):
            text.append(int(whole(model, torch.tensor([text]), 1).argmax()))
    return text[len(prompt) :]


def _generated(model: Any, prompts: list[list[int]], steps: int) -> list[list[int]]:
    width = max(map(len, prompts))
    tokens = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts])
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
    reset_rope(model)
    with quietly():
        output = model.generate(
            tokens, attention_mask=mask, max_new_tokens=steps, do_sample=False, pad_token_id=0, eos_token_id=None
        )
    return output[:, width:].tolist()


def score(model: Any, prompt: list[int], tokens: list[int], shifts: Sequence[int] = (0,)) -> Tensor:
    """Returns all of `score_in_pieces` as one tensor, which suits a short row."""
    return torch.cat(list(score_in_pieces(model, prompt, tokens, shifts)), 1)


def score_in_pieces(
    model: Any,
    prompt: list[int],
    tokens: list[int],
    shifts: Sequence[int] = (0,),
    lead: int = 0,
    may_shift: bool = True,
) -> Iterator[Tensor]:
    """Yields log-probabilities [shifts, some steps, V] before the prompt's last `lead` tokens and each of `tokens`.

    Each shift but 0 is another sample of what a precision costs. Where attention depends on distances alone, all
    positions move by it, which changes nothing but the rounding. Any other model has its embeddings dithered.
    """
    text = torch.tensor([prompt + tokens[:-1]]).expand(len(shifts), -1)
    length, kept, traits, threshold = text.shape[1], lead + len(tokens), traits_of(model), rope_threshold(model)
    require_positions(model, length)
    reset_rope(model)
    bounds = filter(None, (threshold, getattr(model, "max_positions", None)))
    moves = any(shifts) and may_shift and traits.shifts and all(length + max(shifts) <= each for each in bounds)
    offsets = torch.tensor(shifts)[:, None] if moves else None
    if threshold and length > threshold and is_dynamic(model):
        # Past its trained length, dynamic rope is defined by a cache: each key keeps the angles of its own step.
        pieces = _step_by_step(model, text, offsets, len(prompt), lead)
    elif threshold and length - kept < threshold < length:
        pieces = _across_the_threshold(model, text, kept, threshold)
    elif any(shifts) and traits.recurrent and traits.steps:
        # An engine rounds the recurrent state at each step, and a single pass does not.
        pieces = _step_by_step(model, text, offsets, len(prompt), lead)
    else:
        pieces = _at_once(model, text, offsets, kept)
    # A hybrid's first layers have no positions, so a shift alone would leave their rounding as it is.
    with contextlib.nullcontext() if moves and not traits.recurrent else dithered(model, shifts):
        for logits in pieces:
            yield logits.float().log_softmax(-1)


def last_step_through_the_cache(model: Any, text: list[int]) -> Tensor | None:
    """Returns the log-probabilities [V] after a text that outgrows a window, if a whole pass is what scores it."""
    config = model.config.get_text_config()
    windows = [size for key in ("sliding_window", "attention_chunk_size") if (size := largest_setting(config, key))]
    is_at_stake = min(windows, default=_LONGEST_WHOLE) < len(text) <= _LONGEST_WHOLE
    if not is_at_stake or not traits_of(model).steps or rope_threshold(model):
        return None
    run = CachedRun(model)
    run.feed(torch.tensor([text[:-1]]), 1)
    return run.feed(torch.tensor([text[-1:]]), 1)[0, 0].float().log_softmax(-1)


def copies_at_once(model: Any, length: int, steps: int) -> int:
    """Returns how many copies of a text may share a pass."""
    return max(1, _TENSOR_VALUES // _largest_tensor(model, length, steps))


def _size(model: Any, key: str) -> int:
    return max(1, largest_setting(model.config.get_text_config(), key))


def _largest_tensor(model: Any, length: int, steps: int) -> int:
    mlp = max(_size(model, "intermediate_size"), _size(model, "hidden_size"))
    return max(length * max(_size(model, "num_attention_heads") * length, mlp), steps * _size(model, "vocab_size"))


def _runs_in_pieces(model: Any) -> bool:
    if has_a_prefix(model):
        raise GaudiModelsError("PEFT takes no cache beside a prefix, and the reference needs one for so long a text")
    return traits_of(model).pieces


def _at_once(model: Any, text: Tensor, shifts: Tensor | None, kept: int, reading: int = 0) -> Iterator[Tensor]:
    length = text.shape[1]
    fits = length <= _LONGEST_WHOLE and (has_a_prefix(model) or _largest_tensor(model, length, kept) <= _TENSOR_VALUES)
    if fits or not _runs_in_pieces(model):
        yield whole(model, text, kept, shifts, reading)
        return
    with spilled_if_large(model):
        yield from _prefill(model, CachedRun(model, shifts, reading), text, kept)


def _across_the_threshold(model: Any, text: Tensor, kept: int, threshold: int) -> Iterator[Tensor]:
    """LongRoPE turns the whole text by other angles from the step at which it outgrows the threshold."""
    beyond = text.shape[1] - threshold
    yield from _at_once(model, text[:, :threshold], None, kept - beyond)
    yield from _at_once(model, text, None, beyond, reading=1)


def _step_by_step(model: Any, text: Tensor, shifts: Tensor | None, prompt_length: int, lead: int) -> Iterator[Tensor]:
    run, prompt = CachedRun(model, shifts), text[:, :prompt_length]
    with spilled_if_large(model):
        yield from _prefill(model, run, prompt, lead + 1) if _runs_in_pieces(model) else [run.feed(prompt, lead + 1)]
        for step in range(prompt_length, text.shape[1]):
            yield run.feed(text[:, step, None], 1)


def _prefill(model: Any, run: CachedRun, text: Tensor, kept: int) -> Iterator[Tensor]:
    """Yields the logits of the last `kept` positions."""
    length = text.shape[1]
    widest = max(_size(model, "num_attention_heads") * length, _size(model, "vocab_size") if kept > _PIECE // 2 else 0)
    size = min(_PIECE, max(1, _TENSOR_VALUES // widest))
    for start in range(0, length, size):
        end = min(start + size, length)
        wanted = min(end - start, end - (length - kept))
        with rope_reaching(model, length):
            logits = run.feed(text[:, start:end], max(1, wanted))
        if wanted > 0:
            yield logits
