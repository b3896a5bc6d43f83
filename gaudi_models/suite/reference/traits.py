"""What may be done with a model, learnt by trying it on a short text in fp32. Nothing follows from its name."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gaudi_models.errors import GaudiModelsError
from gaudi_models.inputs.architecture import is_recurrent, quietly
from gaudi_models.suite.reference.choices import Choice, steered
from gaudi_models.suite.reference.forward import CachedRun, dithered, has_a_prefix, whole
from gaudi_models.suite.reference.rope import is_dynamic, reset_rope, rope_threshold

_LENGTH, _STEPS, _SHIFT = 14, 3, 7
_SAMPLES = (1, 2, 3, 4)
_SAME = 30  # Two ways to one result differ by at most this many times what another rounding does.
_CLEARLY_APART = 2e-3  # No model is refused for less.
MOVED_BY_ROUNDING = 0.02  # No rounding in fp32 moves a log-probability by more than this.
_LEAST_ROUNDING = 2e-6  # a few steps of fp32 in a log-probability


@dataclass(frozen=True)
class Traits:
    shifts: bool  # Moving all positions changes the rounding, and nothing else.
    pieces: bool  # Its cache takes several further tokens at once.
    steps: bool  # Its cache takes one further token.
    generates: bool  # transformers' `generate` runs it.
    recurrent: bool  # It carries a state from token to token, whose rounding adds up.
    choices: frozenset[Choice]  # Its routers make these.
    rounds_to_fp8: bool = False


def traits_of(model: Any) -> Traits:
    """A model in another dtype than fp32 should be given the traits of the exact one, as `model.traits`."""
    if "traits" not in vars(model):
        with quietly():
            model.traits = _probe(model)
    return model.traits


def _probe(model: Any) -> Traits:
    reset_rope(model)
    threshold = rope_threshold(model) or 0
    if threshold < _STEPS + 2 and not is_dynamic(model):  # No probe fits below it, so all of this one lies above.
        threshold = 0
    room = min(filter(None, (getattr(model, "max_positions", None), threshold, _LENGTH + _SHIFT)))
    length = max(_STEPS + 2, min(_LENGTH, room - _SHIFT))
    start = some_tokens(model, length - _STEPS)
    generated = _attempt(lambda: _generated(model, start))
    text = some_tokens(model, length) if generated is None else generated[0]
    exact, choices = _with_choices(model, text)
    opening, early_choices = _with_choices(model, start)
    with dithered(model, _SAMPLES):
        samples = whole(model, text.expand(len(_SAMPLES), -1), length)
    rounding = max(_gap(samples, exact.expand_as(samples)), _LEAST_ROUNDING)
    moved = _attempt(lambda: whole(model, text, length, torch.tensor([[_SHIFT]])))
    by_shift = torch.inf if moved is None else _gap(moved, exact)
    # Rotating large keys costs far more than dithering shows. A model with a table of positions gets no such benefit.
    credible = max(_SAME * rounding, 0 if getattr(model, "max_positions", None) else MOVED_BY_ROUNDING)
    if shifts := 0 < by_shift <= credible:
        rounding = max(rounding, by_shift)

    def agrees(logits: Tensor | None, expected: Tensor) -> bool:
        return logits is not None and _gap(logits, expected) <= _SAME * rounding

    def contradicts(logits: Tensor, expected: Tensor) -> bool:
        return model.dtype == torch.float32 and not _gap(logits, expected) <= max(_SAME * rounding, _CLEARLY_APART)

    def through_the_cache(size: int) -> Tensor:
        run = CachedRun(model)
        run.feed(start, 1)
        return torch.cat([run.feed(piece, size) for piece in text[:, -_STEPS:].split(size, 1)], 1)

    if not exact.softmax(-1).isfinite().all():
        raise GaudiModelsError("transformers itself gives NaN or Inf in float32 on this checkpoint")
    if contradicts(opening, exact[:, :-_STEPS]):
        raise GaudiModelsError(
            f"transformers' {type(model).__name__} is not causal with this config: a later token moves an earlier "
            f"step's log-probabilities by {_gap(opening, exact[:, :-_STEPS]):.2g}, so it is no reference"
        )
    if generated and contradicts(generated[1], expected := exact[:, -_STEPS - 1 : -1]):
        raise GaudiModelsError(
            f"transformers' {type(model).__name__} disagrees with itself: its generate and its forward pass are "
            f"{_gap(generated[1], expected):.2g} apart in a log-probability, so it is no reference"
        )
    caches, last = not has_a_prefix(model), exact[:, -_STEPS:]
    return Traits(
        shifts=shifts,
        pieces=caches and agrees(_attempt(lambda: through_the_cache(_STEPS)), last),
        steps=caches and agrees(_attempt(lambda: through_the_cache(1)), last),
        generates=generated is not None,
        recurrent=is_recurrent(model),
        choices=choices & early_choices,  # A choice among the keys widens with the text, and is no router's.
    )


def some_tokens(model: Any, length: int) -> Tensor:
    """Returns tokens [1, length] that have no special meaning to the model."""
    configs = model.config, model.config.get_text_config()
    special = [value for config in configs for key, value in vars(config).items() if "token" in key]
    size = min(getattr(configs[1], "vocab_size", 256), 2000)
    plain = [token for token in range(size // 8, size) if token not in special]
    return torch.tensor([[plain[37 * place % len(plain)] for place in range(length)]])


def _generated(model: Any, start: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the whole text, and the logits of its new tokens."""
    settings = {"max_new_tokens": _STEPS, "pad_token_id": 0, "output_logits": True, "return_dict_in_generate": True}
    output = model.generate(input_ids=start, attention_mask=torch.ones_like(start), **settings)
    return output.sequences.view(1, start.shape[1] + _STEPS), torch.stack(output.logits, 1)


def _with_choices(model: Any, text: Tensor) -> tuple[Tensor, frozenset[Choice]]:
    found: set[Choice] = set()
    with steered(model, lambda choice, *_: found.add(choice)):
        return whole(model, text, text.shape[1]), frozenset(found)


def _attempt(work: Callable[[], Any]) -> Any:
    try:
        return work()
    except Exception:  # Model code that cannot do this may raise anything.
        return None


def _gap(logits: Tensor, others: Tensor) -> float:
    if logits.shape != others.shape:
        return torch.inf
    one, other = logits.float().log_softmax(-1), others.float().log_softmax(-1)
    likely = other.topk(min(20, other.shape[-1])).indices  # Some models give their unused tokens -inf.
    return float((one - other).gather(-1, likely).abs().max())
