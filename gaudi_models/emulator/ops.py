"""`torch.ops.hpu`. As one op each, the kernels stay whole under torch.compile and in a graph."""

from collections.abc import Callable
from typing import Any

import torch

from gaudi_models.emulator import attention, kernels

_EXPERTS = "Tensor hidden_states, Tensor expert_routing_table, Tensor router_weights"
_EXPERT_SETTINGS = "bool permuted_weights, str activation, int experts_min, int experts_max"


def _like_first(x: torch.Tensor, *_: Any) -> torch.Tensor:
    return x.new_empty(x.shape)


def _like_attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *_: Any) -> torch.Tensor:
    return q.new_empty((*q.shape[:-1], v.shape[-1]))


# Schema, arithmetic, and the result's shape for torch.compile.
_OPS: tuple[tuple[str, Callable[..., Any], Callable[..., Any]], ...] = (
    (
        "emulated_sdpa(Tensor q, Tensor k, Tensor v, Tensor? mask, float dropout, bool causal, float scale, "
        "str softmax_mode, Tensor? lengths, bool left_padded, int[] window)",
        attention.attend,
        _like_attention,
    ),
    ("emulated_rms_norm(Tensor x, Tensor gamma, float eps)", kernels.rms_norm, _like_first),
    (
        "rotary_pos_embedding(Tensor input, Tensor sin, Tensor cos, Tensor? position_ids, int offset, int mode)",
        kernels.rotate,
        _like_first,
    ),
    (
        f"mixture_of_experts({_EXPERTS}, Tensor[] w1, Tensor[] w2, Tensor[] w3, {_EXPERT_SETTINGS})",
        kernels.experts,
        _like_first,
    ),
    (
        f"mixture_of_experts.fused_weights({_EXPERTS}, Tensor[] w12, Tensor[] w3, {_EXPERT_SETTINGS})",
        kernels.experts_with_fused_weights,
        _like_first,
    ),
)


def define_ops() -> torch.library.Library:
    """The ops exist as long as the returned library does."""
    library = torch.library.Library("hpu", "FRAGMENT")
    for schema, compute, describe in _OPS:
        library.define(f"{schema} -> Tensor")
        name = schema.partition("(")[0]
        library.impl(name, compute, "CPU")
        library.impl(name, describe, "Meta")
    return library
