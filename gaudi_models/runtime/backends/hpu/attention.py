"""Attention through FusedSDPA."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gaudi_models.runtime.backends.attention import Scoring, Visibility, with_padding_last
from gaudi_models.runtime.backends.fp8 import Scaled

# Not -inf: the kernel works in slices, and a slice that is wholly -inf turns into NaN.
_MASKED = -1e9
# The FP8 kernel rounds the probabilities with one scale. This is the finest power of two that leaves room for 1.
_PROBABILITY_SCALE = 2.0**-7
# Each probability below 2^-17 then becomes zero, so over this many keys the kernel loses less than 1% of a row.
MOST_FP8_KEYS = 1024
# Gemma's heads are the widest that the kernel is known to take. A latent of 576 is not tried on it.
WIDEST_HEAD = 256


@dataclass(frozen=True)
class FusedAttention:
    kernel: Any
    softmax_mode: str  # "None", "fast" or "fp32"
    recompute: bool
    takes_lengths: bool

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, visibility: Visibility, scoring: Scoring) -> Tensor:
        if visibility.mask is not None:
            return self.run(q, k, v, scoring, bias=(~visibility.mask).to(q.dtype) * _MASKED)
        # The causal flag replaces the mask, so the kernel has to learn of the padding in another way.
        if not self.takes_lengths or needs_gradients(q, k, v):  # the kernel takes lengths in inference only
            return with_padding_last(partial(self.run, scoring=scoring), q, k, v, visibility)
        return _without_junk(self.run(q, k, v, scoring, lengths=_lengths(visibility)), visibility)

    def in_fp8(self, kernel: Any, q: Scaled, k: Scaled, v: Scaled, visibility: Visibility, scoring: Scoring) -> Tensor:
        """With no scale for the output, the kernel answers in bf16.

        The bridge's tests leave out the fast softmax, and a mask without recompute. Neural Compressor avoids both too.
        """
        mask = visibility.mask
        out, *_ = kernel(
            q.values,
            k.values,
            v.values,
            attn_mask=None if mask is None else (~mask).to(torch.bfloat16) * _MASKED,
            is_causal=mask is None,
            scale=scoring.scale,
            softmax_mode="fp32" if self.softmax_mode == "fp32" else "None",
            d_scale_q=q.scale,
            d_scale_k=k.scale,
            d_scale_v=v.scale,
            q_scale_s=torch.full_like(v.scale, 1 / _PROBABILITY_SCALE),
            d_scale_s=torch.full_like(v.scale, _PROBABILITY_SCALE),
            valid_seq_len=_lengths(visibility) if mask is None else None,
            recompute=True,
        )
        return _without_junk(out, visibility) if mask is None else out

    def run(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scoring: Scoring,
        bias: Tensor | None = None,
        lengths: Tensor | None = None,
    ) -> Tensor:
        """Causal unless there is a bias. The kernel takes positional arguments only."""
        causal, softmax = bias is None, self.softmax_mode
        refused = softmax == "fast" and not causal and needs_gradients(q, k, v)
        recompute = self.recompute and q.shape[2] > 1 and not refused
        return self.kernel.apply(
            q, k, v, bias, scoring.dropout, causal, scoring.scale, softmax, recompute, lengths, "left"
        )


def needs_gradients(*tensors: Tensor) -> bool:
    """What the kernels take for training, whatever the module's mode."""
    return any(tensor.requires_grad for tensor in tensors)


def _lengths(visibility: Visibility) -> Tensor:
    return (visibility.span.shape[0] - visibility.padding).to(torch.int32)


def _without_junk(out: Tensor, visibility: Visibility) -> Tensor:
    """The kernel promises nothing at padded rows, and they reach the cache through the next layer."""
    return out.masked_fill((visibility.span < visibility.padding[:, None])[:, None, :, None], 0)
