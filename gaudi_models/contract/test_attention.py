"""What the backend relies on in FusedSDPA. These run unchanged on a card and on the emulator."""

import pytest
import torch

from gaudi_models.contract.tensors import (
    ATTENTION_TOLERANCE,
    DTYPES,
    FAST_SOFTMAX_TOLERANCE,
    MASKED,
    distance,
    plain_attention,
    put,
    qkv,
    triangle,
)
from gaudi_models.runtime.backends.hpu.quirks import Quirk

BF16 = ATTENTION_TOLERANCE["bfloat16"]


def attend(card, dtype, tensors, seen=None, softmax="None", recompute=True, lengths=None, side="left"):
    [bias] = [None] if seen is None else put(dtype, ~seen * MASKED)
    lengths = lengths and card.upload(lengths)
    arguments = (bias, 0.0, seen is None, 1 / 8, softmax, recompute, lengths, side)
    return card.bridge.attention.apply(*put(dtype, *tensors), *arguments)


def padded_window(queries, keys):
    """[2, 1, queries, keys], in which whole stretches of each row are masked."""
    behind = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
    real = torch.arange(keys) >= torch.tensor([0, 40])[:, None, None, None]
    return ((behind >= 0) & (behind < 50) & real) | (behind == 0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("queries", "keys", "kv_heads", "recompute"),
    [(96, 96, 2, False), (96, 96, 1, True), (1, 96, 4, False), (1, 97, 2, False), (8, 4096, 2, True)],
)
def test_a_full_additive_mask_with_grouped_heads(card, dtype, queries, keys, kv_heads, recompute):
    tensors, seen = qkv(queries, keys, kv_heads), padded_window(queries, keys)
    found = attend(card, dtype, tensors, seen, recompute=recompute)
    assert found.dtype == getattr(torch, dtype)
    assert distance(found, plain_attention(*tensors, seen)) < ATTENTION_TOLERANCE[dtype]


def test_keys_may_be_the_front_of_a_larger_cache(card):
    (q, k, v), seen = qkv(1, 96), padded_window(1, 64)
    query, keys, values, bias = put("float32", q, k, v, ~seen * MASKED)
    found = card.bridge.attention.apply(query, keys[:, :, :64], values[:, :, :64], bias)
    assert distance(found, plain_attention(q, k[:, :, :64], v[:, :, :64], seen)) < ATTENTION_TOLERANCE["float32"]


@pytest.mark.parametrize(("queries", "keys"), [(32, 32), (16, 32), (32, 16)])
def test_the_causal_flag_aligns_top_left(card, queries, keys):
    tensors = qkv(queries, keys)
    expected = plain_attention(*tensors, triangle(queries, keys))
    assert distance(attend(card, "float32", tensors), expected) < ATTENTION_TOLERANCE["float32"]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("side", ["left", "right"])
def test_valid_lengths_keep_the_padding_out(card, dtype, side):
    tensors, real = qkv(), slice(21, None) if side == "left" else slice(11)
    found = attend(card, dtype, tensors, lengths=[32, 11], side=side).cpu()
    short = plain_attention(*(states[1:, :, real] for states in tensors), triangle(11, 11))
    assert distance(found[1:, :, real], short) < ATTENTION_TOLERANCE[dtype]
    assert distance(found[0], plain_attention(*tensors, triangle(32, 32))[0]) < ATTENTION_TOLERANCE[dtype]


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("queries", [1, 96])
def test_the_fp32_softmax_keeps_large_scores_on_the_releases_that_the_table_says(card, recompute, queries):
    tensors, seen = qkv(queries, 96, lift=128), padded_window(queries, 96)
    error = distance(attend(card, "bfloat16", tensors, seen, "fp32", recompute), plain_attention(*tensors, seen))
    assert (error < BF16) == (Quirk.NO_FP32_SOFTMAX not in card.quirks), error


@pytest.mark.parametrize("recompute", [False, True])
def test_the_fp32_softmax_works_with_the_causal_flag_as_the_backend_calls_it(card, recompute):
    tensors = qkv(lift=0 if Quirk.NO_FP32_SOFTMAX in card.quirks else 128)
    start = 0 if Quirk.NO_LENGTHS_WITH_FP32_SOFTMAX in card.quirks else 21
    found = attend(card, "bfloat16", tensors, None, "fp32", recompute, [32 - start] * 2 if start else None)
    expected = plain_attention(*(states[:, :, start:] for states in tensors), triangle(32 - start, 32 - start))
    assert distance(found.cpu()[:, :, start:], expected) < BF16


def test_the_default_softmax_loses_large_scores(card):
    """The emulator assumes so. If this fails on a card, the emulator is harsher than it need be."""
    tensors = qkv(lift=128)
    assert distance(attend(card, "bfloat16", tensors), plain_attention(*tensors, triangle(32, 32))) > 5 * BF16


def test_the_fast_softmax_is_close_on_ordinary_scores(card):
    tensors = qkv()
    found = attend(card, "bfloat16", tensors, softmax="fast")
    assert distance(found, plain_attention(*tensors, triangle(32, 32))) < FAST_SOFTMAX_TOLERANCE


def test_the_wrappers_refusals(card):
    apply, tensors = card.bridge.attention.apply, put("bfloat16", *qkv())
    with pytest.raises(AttributeError):
        apply(*tensors, None, 0.0, True, None, None)
    with pytest.raises(AssertionError):
        apply(*tensors, None, 0.0, False, None, "None", True, card.upload([32, 11]))
    with pytest.raises(AssertionError):
        apply(*tensors, None, 0.0, True, None, "None", True, None, "left", True)
    with pytest.raises(ValueError):  # noqa: PT011
        apply(*tensors, *put("bfloat16", torch.zeros(2, 32, 32)))
    if Quirk.NO_FP32_SOFTMAX not in card.quirks:
        with pytest.raises(AssertionError):
            attend(card, "float32", qkv(), softmax="fp32")
