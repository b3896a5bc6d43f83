"""Backward through a fused op: its arithmetic runs again, under autograd and with the same random numbers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def differentiable(op: Callable[..., Tensor], arithmetic: Callable[..., Tensor], *args: Any) -> Tensor:
    """`op(*args)`, where `arithmetic` is what the op computes."""
    if torch.is_grad_enabled() and any(isinstance(each, Tensor) and each.requires_grad for each in args):
        return _Recomputed.apply(op, arithmetic, *args)
    return op(*args)


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, op: Callable[..., Tensor], arithmetic: Callable[..., Tensor], *args: Any) -> Tensor:
        context.arithmetic, context.random_state = arithmetic, torch.get_rng_state()
        context.others = [None if isinstance(each, Tensor) else each for each in args]
        context.save_for_backward(*(each if isinstance(each, Tensor) else None for each in args))
        return op(*args)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        needed = context.needs_input_grad[2:]
        given = zip(context.saved_tensors, context.others, needed, strict=True)
        args = [other if saved is None else saved.detach().requires_grad_(wanted) for saved, other, wanted in given]
        with torch._C.DisableTorchFunction(), torch.enable_grad(), torch.random.fork_rng(devices=[]):
            torch.set_rng_state(context.random_state)
            inputs = [each for each, wanted in zip(args, needed, strict=True) if wanted]
            found = iter(torch.autograd.grad(context.arithmetic(*args), inputs, gradient))
        return None, None, *(next(found) if wanted else None for wanted in needed)
