"""Set-ups that a server often has in the checkpoint's place. The reference tries each on a row that is wrong."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gaudi_models.inputs.architecture import largest_setting
from gaudi_models.suite.reference.passes import score

_USUAL_BASES = (1e3, 1e4, 2.5e4, 5e4, 1e5, 2.5e5, 5e5, 1e6, 5e6, 1e7)
_REFINEMENTS = 12
_LONGEST = 2048  # tokens of a row that is run many times
_FEWEST_KEPT = 16


@dataclass(frozen=True)
class WrongRow:
    prompt: list[int]
    tokens: list[int]
    error: Callable[[Tensor], float]  # how far the server's figures are from log-probabilities [steps, V]
    tolerated: float


def cause_of(row: WrongRow, model: Any, bos: int | None) -> str | None:
    """Returns the first set-up under which the row would have passed."""
    for what, error in _tried(row, model, bos):
        if error <= row.tolerated:
            return what
    return None


def _tried(row: WrongRow, model: Any, bos: int | None) -> Iterator[tuple[str, float]]:
    def error(prompt: list[int] = row.prompt) -> float:
        return row.error(score(model, prompt, row.tokens)[0])

    length, config = len(row.prompt), model.config.get_text_config()
    if bos is not None and length + len(row.tokens) < (getattr(model, "max_positions", None) or math.inf):
        yield "a BOS were put before the prompt", error([bos, *row.prompt])
    for kept in (2**exponent for exponent in reversed(range(length.bit_length()))):
        if _FEWEST_KEPT <= kept < length:
            yield f"only the last {kept} tokens of the prompt were read", error(row.prompt[-kept:])
            yield f"only the first {kept} tokens of the prompt were read", error(row.prompt[:kept])
    if length + len(row.tokens) > _LONGEST:
        return
    if 0 < (window := largest_setting(config, "sliding_window")) < length + len(row.tokens):
        for what, size in ((f"every layer had the window of {window}", window), ("no layer had a window", _LONGEST)):
            with contextlib.suppress(Exception):  # Not every model takes a mask of its caller's.
                yield what, row.error(_within(model, row, size))
    rope = getattr(config, "rope_parameters", None) or {}
    if base := rope.get("rope_theta") or getattr(config, "rope_theta", None):
        yield from _other_ropes(model, base, error)


@torch.no_grad()
def _within(model: Any, row: WrongRow, window: int) -> Tensor:
    text = torch.tensor([row.prompt + row.tokens[:-1]])
    distances = torch.arange(text.shape[1])[:, None] - torch.arange(text.shape[1])
    mask = torch.where((distances >= 0) & (distances < window), 0.0, torch.finfo(torch.float32).min)
    logits = model(input_ids=text, attention_mask=mask[None, None], use_cache=False).logits
    return logits[0, -len(row.tokens) :].float().log_softmax(-1)


def _other_ropes(model: Any, base: float, error: Callable[[], float]) -> Iterator[tuple[str, float]]:
    from scipy.optimize import minimize_scalar

    tables = [(table, table.clone()) for name, table in model.named_buffers() if name.endswith(".inv_freq")]

    def with_angles(angles: Callable[[Tensor, Tensor], Tensor]) -> float:
        try:
            for table, own in tables:
                table.copy_(angles(own, torch.arange(len(own)) / len(own)))
            return error()
        finally:
            for table, own in tables:
                table.copy_(own)

    def with_base(other: float) -> float:
        return with_angles(lambda own, powers: own * (other / base) ** -powers)

    def named(other: float) -> str:
        return f"the rope base were {other:,.0f}, where the checkpoint has {base:,.0f}"

    if any(not torch.allclose(own, base ** -(torch.arange(len(own)) / len(own)), rtol=1e-3) for _, own in tables):
        yield "the rope's scaling were left out", with_angles(lambda _, powers: base**-powers)
    if not tables:
        return
    errors = {other: with_base(other) for other in _USUAL_BASES if other != base}
    nearest = min(errors, key=errors.__getitem__)
    below = max((each for each in (*errors, base) if each < nearest), default=nearest / 10)
    above = min((each for each in (*errors, base) if each > nearest), default=nearest * 10)
    bounds, steps = (math.log(below), math.log(above)), {"maxiter": _REFINEMENTS}
    fit = minimize_scalar(lambda log: with_base(math.exp(log)), bounds=bounds, method="bounded", options=steps)
    # A round number is the likelier one, unless another fits far better.
    is_round = errors[nearest] <= 2 * fit.fun
    yield (named(nearest), errors[nearest]) if is_round else (named(float(f"{math.exp(fit.x):.2g}")), fit.fun)
