"""Catching each choice of the best few scores that a model makes for a token, as every router does."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gaudi_models.inputs.architecture import blocks_of
from gaudi_models.suite.reference.forward import Span, running

_TOPK, _MAX, _ARGMAX = (torch.topk, Tensor.topk), (torch.max, Tensor.max), (torch.argmax, Tensor.argmax)
_CHOOSERS = {*_TOPK, *_MAX, *_ARGMAX}


class Choice(NamedTuple):
    """One place in a model where `count` of `width` scores win. A grouped router has several."""

    block: str
    width: int
    count: int  # type: ignore[assignment]
    turn: int  # among the like choices of this block in one pass


# It gets the scores [copies, tokens, groups, width], and returns the winners [copies, tokens, groups, count] or None.
Steer = Callable[[Choice, Span, Tensor], Tensor | None]


@contextlib.contextmanager
def steered(model: Any, steer: Steer) -> Iterator[None]:
    mode = _Steering(steer)
    with contextlib.ExitStack() as hooks:
        hooks.enter_context(model.register_forward_pre_hook(lambda *_: mode.turns.clear()))
        for name, block in blocks_of(model).items():
            hooks.enter_context(block.register_forward_pre_hook(partial(mode.enter_block, name)))
        with mode:
            yield


class _Steering(TorchFunctionMode):
    def __init__(self, steer: Steer) -> None:
        super().__init__()
        self._steer, self._block = steer, ""
        self.turns: Counter[tuple[str, int, int]] = Counter()

    def enter_block(self, name: str, *_: Any) -> None:
        self._block = name

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs := kwargs or {}))
        if func not in _CHOOSERS or not args or not (span := running.get()):
            return result
        names = ("input", "k", "dim", "largest") if func in _TOPK else ("input", "dim")
        given = dict(zip(names, args, strict=False)) | kwargs
        scores, dim = given["input"], given.get("dim", -1 if func in _TOPK else None)
        if not (isinstance(dim, int) and given.get("largest", True) and _is_for_each_token(scores, dim, span)):
            return result
        kind = self._block, scores.shape[-1], int(given.get("k", 1))
        self.turns[kind] += 1
        by_token = scores.reshape(span.copies, span.end - span.start, -1, scores.shape[-1]).float()
        if (
            not 0 < kind[2] < kind[1]
            or (winners := self._steer(Choice(*kind, self.turns[kind]), span, by_token)) is None
        ):
            return result
        if func in _ARGMAX:
            return winners.reshape(result.shape)
        values = scores.gather(-1, winners.reshape(*scores.shape[:-1], -1))
        return type(result)((values.reshape(result.values.shape), winners.reshape(result.indices.shape)))


def _is_for_each_token(scores: Tensor, dim: int, span: Span) -> bool:
    tokens, leading = span.end - span.start, tuple(scores.shape[:-1])
    is_by_token = leading[:1] == (span.copies * tokens,) or leading[:2] == (span.copies, tokens)
    return is_by_token and scores.is_floating_point() and dim % scores.dim() == scores.dim() - 1
