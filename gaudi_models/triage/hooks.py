"""Watching a model from outside, so that its own code pays nothing for it."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from gaudi_models.base.options import RunOptions
from gaudi_models.devices.mode import with_its_mode
from gaudi_models.runtime.generation.runner import StepRunner
from gaudi_models.runtime.layers.attention_core import AttentionCore


def watchable(options: RunOptions) -> RunOptions:
    """A graph or a compiled region runs no hooks, and a split batch runs them in parts, so these go. The mode stays."""
    options = replace(with_its_mode(options), batch_split=1, decode_batch_split=1)
    return replace(options, graphs=False, limit_graphs=False, compile=False, static_compile=False)


def on_host(tensor: Tensor) -> Tensor:
    """A copy in fp32: engines add to their residual stream in place."""
    return tensor.detach().cpu().to(torch.float32, copy=True)


class Hooks(contextlib.ExitStack):
    """All are removed on leaving the `with`."""

    _is_muted = False

    def skip_rereading(self, runner: StepRunner) -> None:
        """A row that LongRoPE reads anew is no step of the request, so the hooks see nothing of it."""
        reread = runner.reread

        def muted(*arguments: Any) -> None:
            with patch.object(self, "_is_muted", True):
                reread(*arguments)

        self.enter_context(patch.object(runner, "reread", muted))

    def before(self, module: nn.Module, see: Callable[..., object]) -> None:
        """`see` gets the module's own arguments."""

        def hook(module: nn.Module, args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
            if not self._is_muted:
                see(*args, **keywords)

        self.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))

    def after(self, module: nn.Module, see: Callable[[Tensor], Tensor | None]) -> None:
        """`see` gets the result, or the first of several, and may return a tensor to take its place."""

        def hook(module: nn.Module, args: Any, result: Any) -> Tensor | None:
            return None if self._is_muted else see(result[0] if isinstance(result, tuple) else result)

        self.enter_context(module.register_forward_hook(hook))

    def on_topk(self, choose: Callable[[Tensor, Tensor], Tensor | None]) -> None:
        """`choose` gets the scores and the indices of each topk along a last axis, and may return other indices."""
        original = torch.topk

        def topk(input: Tensor, k: int, dim: int = -1, *args: Any, **keywords: Any) -> Any:
            found = original(input, k, dim, *args, **keywords)
            if dim not in (-1, input.dim() - 1) or (other := choose(input, found.indices)) is None:
                return found
            return type(found)((input.gather(-1, other), other))

        for owner in (torch, Tensor):
            self.enter_context(patch.object(owner, "topk", topk))

    def before_attention(self, model: nn.Module, see: Callable[..., object]) -> None:
        """`see` gets the arguments of `Backend.attend`, for all of a step at once. Keys and values may be FP8."""
        for module in model.modules():
            if isinstance(module, AttentionCore):
                self.before(module, lambda *args: see(*args[:5]))
