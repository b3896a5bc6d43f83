"""Inputs for the card, and the plain arithmetic that its answers are held to."""

import torch

from gaudi_models.suite.samples.weights import draw

DTYPES = ("float32", "bfloat16")
# Absolute, as in the bridge's own tests.
ATTENTION_TOLERANCE = {"float32": 1e-3, "bfloat16": 0.08}
FAST_SOFTMAX_TOLERANCE = 0.13
MASKED = -1e9


def drawn(name, *shape):
    """Values that bf16 holds exactly, so that both dtypes start from the same numbers."""
    return draw(name, *shape).bfloat16().float()


def put(dtype, *tensors):
    return [tensor.to(getattr(torch, dtype)).to("hpu") for tensor in tensors]


def qkv(queries=32, keys=32, kv_heads=2, lift=0):
    """A `lift` of 128 puts every score near 2,048, and changes no probability."""
    q, k = drawn("q", 2, 4, queries, 64), drawn("k", 2, kv_heads, keys, 64)
    q[..., 0] = k[..., 0] = lift
    return q, k, drawn("v", 2, kv_heads, keys, 64)


def plain_attention(q, k, v, seen):
    k, v = (states.double().repeat_interleave(q.shape[1] // k.shape[1], 1) for states in (k, v))
    return ((q.double() @ k.mT / 8).masked_fill(~seen, MASKED).softmax(-1) @ v).float()


def triangle(queries, keys):
    return torch.ones(queries, keys, dtype=torch.bool).tril()


def distance(found, expected):
    """NaN if either holds one, which no comparison passes."""
    return (found.cpu().float() - expected).abs().max().item()
