"""FusedSDPA: the wrapper's own refusals, then ours, then the arithmetic."""

from typing import Any

import torch
from torch import Tensor

from gaudi_models.runtime.emulator.card import CARD, NotEmulated, require
from gaudi_models.runtime.emulator.gradients import differentiable
from gaudi_models.runtime.emulator.quantized import FP8, narrow, widen

_FP32_SOFTMAX_SINCE = (1, 20)  # the wrapper's checks changed at some point after 1.19; taken to be then too
_WINDOWS_SINCE = (1, 22)
_DTYPES = (torch.float32, torch.bfloat16)
_SLICE = 32  # keys; the real size is not published
_JUNK = 3e4
_SCORES_AT_ONCE = 2**23


class FusedSDPA:
    @staticmethod
    def apply(*args: Any) -> Tensor:
        if len(args) > 13 and CARD.release_number < _WINDOWS_SINCE:
            raise TypeError(f"FusedSDPA takes at most 13 arguments in release {CARD.release}")
        return _forward(*args)


def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    softmax_mode: str = "None",
    recompute_mode: bool | None = None,
    valid_seq_len: Tensor | None = None,
    seq_padding_type: str = "left",
    return_dropout_mask: bool = False,
    return_attn_probs: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    sink: Tensor | None = None,
) -> Tensor:
    softmax, padding = softmax_mode.lower(), seq_padding_type.lower()  # None raises AttributeError, as in the bridge
    later = CARD.release_number >= _FP32_SOFTMAX_SINCE
    training = q.requires_grad or k.requires_grad or v.requires_grad
    recompute = (CARD.recompute if recompute_mode is None else recompute_mode) and not return_attn_probs
    recompute = recompute or (later and not training and q.shape[-2] == 1)

    assert not (return_attn_probs and training), "return_attn_probs is for inference only"
    assert not (training and recompute and softmax == "fast" and not is_causal), "training with fast needs is_causal"
    assert not (return_dropout_mask and recompute), "return_dropout_mask does not work with recompute"
    if valid_seq_len is not None:
        allowed = (is_causal or training) if later else (is_causal and not training and attn_mask is None)
        assert allowed, "valid_seq_len needs causal inference with no mask"
    if later:
        assert softmax != "fp32" or q.dtype == torch.bfloat16, "the fp32 softmax is for bf16 inputs only"
        if attn_mask is not None and attn_mask.dim() == 2:
            assert attn_mask.shape == (q.shape[-2], k.shape[-2]), "a 2-D mask must be (queries, keys)"
    if attn_mask is not None and attn_mask.dim() == 3 and is_gqa(q, k):
        raise ValueError("with grouped heads the mask must be 4-D")

    if return_dropout_mask or return_attn_probs or sink is not None:
        raise NotEmulated("FusedSDPA's sinks and extra results")
    _refuse_the_unconfirmed(q, k, v, attn_mask, is_causal, valid_seq_len, padding)
    if softmax not in ("fast", "fp32") or (softmax == "fp32" and not later):
        softmax = "none"  # an unknown word selects the default, with no error
    window = list(window_size) if recompute else [-1, -1]  # dropped with no error
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    settings = (dropout_p, is_causal, scale, softmax, valid_seq_len, padding == "left", window)
    return differentiable(torch.ops.hpu.emulated_sdpa, attend, q, k, v, attn_mask, *settings, [])


def fp8_fused_sdpa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    softmax_mode: str = "None",
    d_scale_q: Tensor | None = None,
    d_scale_k: Tensor | None = None,
    d_scale_v: Tensor | None = None,
    q_scale_s: Tensor | None = None,
    q_scale_o: Tensor | None = None,
    d_scale_s: Tensor | None = None,
    is_amax_s: bool = False,
    is_amax_o: bool = False,
    valid_seq_len: Tensor | None = None,
    seq_padding_type: str = "left",
    recompute: bool | None = None,
) -> tuple[Tensor, None, None]:
    assert valid_seq_len is None or (is_causal and attn_mask is None), "valid_seq_len needs is_causal and no mask"
    scales, padding = [d_scale_q, d_scale_k, d_scale_v, q_scale_s, d_scale_s], seq_padding_type.lower()
    require(
        "fp8_fused_sdpa",
        (q_scale_o is None and not (is_amax_s or is_amax_o), "an FP8 result and measuring are not emulated"),
        (all(each is not None for each in scales), "q, k, v and the softmax's result each need their scales"),
        (q.dtype == FP8, "q, k and v must be FP8"),
        (softmax_mode.lower() != "fast", "the fast softmax is not tested on the card"),
        (is_causal or (CARD.recompute if recompute is None else recompute), "a mask without recompute is inaccurate"),
    )
    _refuse_the_unconfirmed(q, k, v, attn_mask, is_causal, valid_seq_len, padding, (FP8,))
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    settings = (dropout_p, is_causal, scale, softmax_mode.lower(), valid_seq_len, padding == "left", [-1, -1])
    return torch.ops.hpu.emulated_sdpa(q, k, v, attn_mask, *settings, scales), None, None


def _refuse_the_unconfirmed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: bool,
    lengths: Tensor | None,
    padding: str,
    dtypes: tuple[torch.dtype, ...] = _DTYPES,
) -> None:
    rules = [
        (q.dim() in (3, 4) and q.dim() == k.dim() == v.dim(), "q, k and v must all be 3-D or all 4-D"),
        (q.dtype in dtypes and q.dtype == k.dtype == v.dtype, "q, k and v must all be fp32 or all bf16"),
        (k.shape[:-1] == v.shape[:-1] and q.shape[0] == k.shape[0], "the shapes of q, k and v do not match"),
        (q.dim() == 3 or q.shape[1] % k.shape[1] == 0, "the query heads must be a multiple of the key heads"),
    ]
    if mask is not None:
        rules += [
            (not causal, "is_causal cannot be combined with a mask"),
            (mask.dtype in (torch.bool, result_dtype(q)), "the mask must be bool or of q's dtype"),
            (mask.shape[-1] == k.shape[-2], "the mask must have one entry for each key"),
        ]
    if lengths is not None:
        rules += [
            (lengths.dtype == torch.int32 and lengths.shape == q.shape[:1], "valid_seq_len must be int32 [batch]"),
            (padding in ("left", "right"), "seq_padding_type must be left or right"),
            (q.shape[-2] == k.shape[-2], "valid_seq_len needs as many queries as keys"),
        ]
    require("FusedSDPA", *rules)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout: float,
    causal: bool,
    scale: float,
    softmax: str,
    lengths: Tensor | None,
    left_padded: bool,
    window: list[int],
    fp8_scales: list[Tensor],
) -> Tensor:
    dtype, keys, grouped = result_dtype(q), k.shape[-2], (*k.shape[:-2], -1)  # heads that share a key share one matmul
    q, k, v = (widen(x) * fp8_scales[index] if fp8_scales else x.float() for index, x in enumerate((q, k, v)))
    padded = None
    if lengths is not None:
        real = lengths.view(-1, *[1] * (q.dim() - 1))
        padded = torch.arange(keys) < keys - real if left_padded else torch.arange(keys) >= real

    def run(queries: slice) -> Tensor:
        part = q[..., queries, :]
        shape = (*part.shape[:-1], -1)
        scores = (part.reshape(*grouped, q.shape[-1]) @ k.mT).view(shape) * scale
        if softmax != "fp32":
            scores = scores.to(dtype).float()  # an assumption: it explains why Qwen2 needs the fp32 softmax
        if mask is not None:
            own = mask[..., queries, :] if mask.shape[-2] > 1 else mask
            scores = scores.masked_fill(~own, -torch.inf) if own.dtype == torch.bool else scores + _as_sliced(own)
        if causal or window != [-1, -1]:
            behind = torch.arange(q.shape[-2])[queries, None] - torch.arange(keys)  # top-left: query i sees keys 0 to i
            back, ahead = (limit if limit >= 0 else keys + q.shape[-2] for limit in window)
            scores = scores.masked_fill((behind > back) | (-behind > (0 if causal else ahead)), -torch.inf)
        if padded is not None:
            scores = scores.masked_fill(padded, -torch.inf)
        weights = torch.dropout(_softmax(scores, softmax == "fast"), dropout, train=True)
        weights = widen(narrow(weights.float() * fp8_scales[3])) * fp8_scales[4] if fp8_scales else weights.to(dtype)
        return (weights.float().reshape(*grouped, keys) @ v).view(shape).to(dtype)

    step = max(1, _SCORES_AT_ONCE // (q.shape[:-2].numel() * keys))
    out = torch.cat([run(slice(start, start + step)) for start in range(0, q.shape[-2], step)], -2)
    return out if padded is None else torch.where(padded.mT, _JUNK * torch.arange(out.shape[-1]).cos().to(dtype), out)


def attend_in_part(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float, scale: float, causal: bool, *rest: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Also returns each query's largest score and the inverse of its sum of powers, by which parts are merged."""
    _, softmax, lengths, _ = rest
    require(
        "sdpa_recomp_fwd",
        (lengths is None and not dropout, "lengths and dropout are not emulated"),
        (mask is None or (mask.dtype == q.dtype and not causal), "a mask must be additive, and without is_causal"),
    )
    scores = q.float() @ k.float().mT * scale
    scores = (scores if softmax == "fp32" else scores.to(q.dtype).float()) + (0 if mask is None else mask)
    if causal:
        scores = scores.masked_fill(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -torch.inf)
    largest = scores.amax(-1, keepdim=True).clamp(min=torch.finfo(q.dtype).min)
    powers = (scores - largest).exp()
    inverse = 1 / powers.sum(-1, keepdim=True).clamp(min=1)  # A part that is wholly masked then counts for nothing.
    return ((powers * inverse).to(q.dtype).float() @ v.float()).to(q.dtype), largest, inverse, torch.empty(0)


def is_gqa(q: Tensor, k: Tensor) -> bool:
    return q.dim() == 4 and k.shape[1] not in (1, q.shape[1])


def gqa_input_reshape_fwd(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> tuple[Tensor | None, ...]:
    """The heads get two axes: that of the keys, and the queries that share one."""
    groups = k.shape[1]
    mask = mask if mask is None else mask.unflatten(1, (groups if mask.shape[1] > 1 else 1, -1))
    return *(each.unflatten(1, (groups, -1)) for each in (q, k, v)), mask


def gqa_output_reshape(tensor: Tensor) -> Tensor:
    return tensor.flatten(1, 2)


def result_dtype(q: Tensor) -> torch.dtype:
    return torch.bfloat16 if q.dtype == FP8 else q.dtype


def _as_sliced(bias: Tensor) -> Tensor:
    """The kernel's tests warn that a slice of a row that is wholly -inf is unsafe: here it makes the row NaN.

    That is only our precaution, since vllm-gaudi passes such masks to cards in every chunked prefill.
    """
    infinite = bias.isneginf()
    if CARD.guest or not infinite.any():
        return bias
    broken = torch.stack([part.all(-1) for part in infinite.split(_SLICE, -1)]).any(0)
    return bias.masked_fill(broken[..., None], torch.nan)


def _softmax(scores: Tensor, fast: bool) -> Tensor:
    if not fast:
        return scores.softmax(-1)
    powers = (scores - scores.amax(-1, keepdim=True)).bfloat16().exp()
    return powers / powers.sum(-1, keepdim=True)
