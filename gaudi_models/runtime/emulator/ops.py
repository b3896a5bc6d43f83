"""`torch.ops.hpu`. As one op each, the kernels stay whole under torch.compile and in a graph."""

from collections.abc import Callable
from typing import Any

import torch

from gaudi_models.runtime.emulator import attention, kernels, paged, quantized

_EXPERTS = "Tensor hidden_states, Tensor expert_routing_table, Tensor router_weights"
_EXPERT_SETTINGS = "bool permuted_weights, str activation, int experts_min, int experts_max"


def _like_first(x: torch.Tensor, *_: Any) -> torch.Tensor:
    return x.new_empty(x.shape)


def _like_attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *_: Any) -> torch.Tensor:
    return q.new_empty((*q.shape[:-1], v.shape[-1]), dtype=attention.result_dtype(q))


def _with_row_figures(whole: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, ...]:
    return whole, *(whole.new_empty((*whole.shape[:-1], 1), dtype=dtype) for _ in range(2))


# Schema, arithmetic, and the result's shape for torch.compile.
_OPS: tuple[tuple[str, Callable[..., Any], Callable[..., Any]], ...] = (
    (
        "emulated_sdpa(Tensor q, Tensor k, Tensor v, Tensor? mask, float dropout, bool causal, float scale, "
        "str softmax_mode, Tensor? lengths, bool left_padded, int[] window, Tensor[] fp8_scales)",
        attention.attend,
        _like_attention,
    ),
    (
        "sdpa_recomp_fwd(Tensor q, Tensor k, Tensor v, Tensor? attention_mask, float p, float scale, bool is_causal, "
        "bool requires_backward, str softmax_mode, Tensor? valid_seq_len, str seq_padding_type) "
        "-> (Tensor, Tensor, Tensor, Tensor)",
        attention.attend_in_part,
        lambda q, *rest: (*_with_row_figures(_like_attention(q, *rest), torch.float32), q.new_empty(0).float()),
    ),
    (
        "block_softmax(Tensor attn, Tensor block_bias, Tensor block_groups) -> (Tensor, Tensor, Tensor)",
        paged.block_softmax,
        lambda scores, *_: _with_row_figures(_like_first(scores), scores.dtype),
    ),
    (
        "block_softmax_adjustment(Tensor block_maxes, Tensor block_sums, Tensor block_groups, SymInt batch_size, "
        "SymInt[] out_shape)",
        paged.block_softmax_adjustment,
        lambda largest, sums, groups, batch, shape: largest.new_empty(shape),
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
    (
        "cast_to_fp8_v2(Tensor input, Tensor? scale=None, bool stochastic_rounding=False, bool is_amax=False, "
        "ScalarType? dtype=None) -> (Tensor, Tensor)",
        quantized.cast_to_fp8,
        lambda x, *_: (x.new_empty(x.shape, dtype=quantized.FP8), x.new_empty(0, dtype=torch.float32)),
    ),
    (
        "cast_from_fp8(Tensor input, Tensor? scale, ScalarType out_dtype)",
        quantized.cast_from_fp8,
        lambda x, scale, dtype: x.new_empty(x.shape, dtype=dtype),
    ),
    (
        "fp8_gemm_v2(Tensor A, bool trans_A, Tensor B, bool trans_B, Tensor? D, ScalarType out_dtype, "
        "Tensor? A_scale_inv=None, Tensor? B_scale_inv=None, Tensor? bias=None, bool accumulate=False)",
        quantized.gemm,
        quantized.gemm_result,
    ),
    (
        "convert_from_uint4(Tensor input, Tensor scale, Tensor? zero_point, ScalarType out_dtype)",
        quantized.convert_from_uint4,
        lambda words, scales, zeros, dtype: scales.new_empty(len(words), scales.shape[1]),
    ),
)


def define_ops() -> torch.library.Library:
    """The ops exist as long as the returned library does."""
    library = torch.library.Library("hpu", "FRAGMENT")
    for schema, compute, describe in _OPS:
        library.define(schema if "->" in schema else f"{schema} -> Tensor")
        name = schema.partition("(")[0]
        library.impl(name, compute, "CPU")
        library.impl(name, describe, "Meta")
    return library
