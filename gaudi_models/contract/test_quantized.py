"""What the backend relies on in the FP8 and 4-bit kernels."""

import math
from dataclasses import replace

import pytest
import torch

from gaudi_models.base.fp8_config import FP8_LIMITS
from gaudi_models.contract.tensors import DTYPES, distance, drawn, plain_attention, put, qkv, triangle
from gaudi_models.runtime.backends.attention import Scoring, Visibility
from gaudi_models.runtime.backends.fp8 import FP8, Scaled, rounded
from gaudi_models.runtime.backends.hpu.attention import MOST_FP8_KEYS, FusedAttention
from gaudi_models.runtime.backends.packed import Codes, PackedWeight


def on_card(x, scale):
    """From the host, as weights come."""
    scale = torch.as_tensor(scale)
    return Scaled(rounded(x, scale[..., None], 240).to("hpu"), scale.to("hpu"))


def meant(x):
    return x.values.cpu().float() * x.scale.cpu()[..., None]


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_fp8_cast_rounds_to_the_nearest_and_saturates_at_the_cards_limit(card, dtype):
    x, scale = torch.cat([drawn("x", 256) * 8, torch.tensor([2**-11, 2**-12, 1e4, -1e4])]), torch.tensor(0.25)
    found = card.from_fp8(Scaled(card.to_fp8(*put(dtype, x), scale.to("hpu")), scale.to("hpu")))
    assert distance(found, rounded(x, scale, FP8_LIMITS[card.fp8_card]).float() * scale) == 0


@pytest.mark.parametrize("by_channel", [False, True])
def test_fp8_gemm_takes_the_hosts_bytes_a_scale_for_each_channel_and_a_bias(card, by_channel):
    x, bias = on_card(drawn("x", 2, 3, 100), 2**-4), drawn("bias", 36)
    weight = on_card(drawn("w", 36, 100), 2.0 ** (torch.arange(36) % 3 - 5) if by_channel else 2**-4)
    found = card.fp8_linear(x, weight, bias.to("hpu"))
    assert distance(found, meant(x) @ meant(weight).T + bias) < 1e-3


def test_fp8_gemm_is_batched_and_its_fp32_result_keeps_large_scores(card):
    q, k, _ = (on_card(each, 1.0) for each in qkv(kv_heads=4, lift=128))
    assert distance(card.fp8_matmul(q, k, True, torch.float32), meant(q) @ meant(k).mT) < 0.05


@pytest.mark.parametrize("flag", [False, True], ids=["mask", "causal_flag"])
def test_fp8_fused_attention_answers_in_bf16_and_keeps_large_scores_and_padding(card, flag):
    q, k, v = (on_card(each, 1.0) for each in qkv(lift=128))
    padding, slots = torch.tensor([0, 5], dtype=torch.int32), torch.arange(32, dtype=torch.int32)
    real = (slots >= padding[:, None])[:, None, None]
    seen = triangle(32, 32) & real
    visibility = Visibility(slots.to("hpu"), padding.to("hpu"), None if flag else seen.to("hpu"))
    fused = FusedAttention(card.bridge.attention, "fp32", recompute=False, takes_lengths=True)
    found = fused.in_fp8(card.bridge.fp8_attention, q, k, v, visibility, Scoring(1 / 8))
    assert found.dtype == torch.bfloat16
    assert distance(found.cpu() * real.mT, plain_attention(meant(q), meant(k), meant(v), seen) * real.mT) < 0.2


@pytest.mark.parametrize("softmax", ["None", "fast"])
def test_fp8_fused_attention_decodes_under_a_mask(card, softmax):
    q, k, v = (on_card(each, 1.0) for each in qkv(queries=1))
    seen = (torch.arange(32) >= torch.tensor([[0], [5]]))[:, None, None]
    visibility = Visibility(card.upload(range(32)), card.upload([0, 5]), seen.to("hpu"))
    fused = FusedAttention(card.bridge.attention, softmax, recompute=False, takes_lengths=True)
    found = fused.in_fp8(card.bridge.fp8_attention, q, k, v, visibility, Scoring(1 / 8))
    assert distance(found, plain_attention(meant(q), meant(k), meant(v), seen)) < 0.2


@pytest.mark.parametrize("sink", [0.0, 4.0, 12.0])
@pytest.mark.parametrize("keys", [1024, 2048, 8000, 32_000, 128_000])
@pytest.mark.parametrize("attention", ["eager", "flash"])
def test_fp8_attention_keeps_an_even_tail_of_any_length(card, attention, keys, sink):
    backend = type(card)(replace(card.options, dtype="bfloat16", attention=attention))
    is_sink, first = (torch.arange(keys) == 0).float().view(1, 1, -1, 1), (torch.arange(16) == 0).float()
    q, k, v = (on_card(x, 1.0) for x in (first.view(1, 1, 1, -1), is_sink * first * sink, (1 - is_sink) * first))
    mask = torch.ones(1, 1, 1, keys, dtype=torch.bool).to("hpu")
    found = backend.attend_fp8(q, k, v, Visibility(card.upload(range(keys)), card.upload([0]), mask), Scoring(1.0))
    exact = (keys - 1) / (keys - 1 + math.exp(sink))
    in_fp8_kernel = attention == "flash" and keys <= MOST_FP8_KEYS
    tolerance = {"rel": 1 / 16, "abs": 0.01} if in_fp8_kernel else {"rel": 0.01}
    assert found.cpu().flatten()[0].item() == pytest.approx(exact, **tolerance)


def test_an_fp8_cache_is_cleared_written_by_index_and_gathered(card):
    cache, new = torch.empty(1, 2, 8, 16, dtype=FP8, device="hpu").fill_(0), on_card(drawn("new", 1, 2, 1, 16), 1.0)
    cache.index_copy_(2, card.upload([5], torch.int64), new.values)
    found = card.from_fp8(Scaled(cache.index_select(2, card.upload([4, 5])), new.scale))
    assert distance(found, torch.cat([torch.zeros(1, 2, 1, 16), meant(new)], 2)) == 0


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("block", [8, 128])
def test_packed_weights_equal_plain_dequantisation_also_below_their_zero(card, bits, block):
    generator = torch.Generator().manual_seed(0)
    codes, zeros = (
        torch.randint(2**bits, (n, 40), generator=generator, dtype=torch.uint8) for n in (256, 256 // block)
    )
    scales = drawn("scales", 256 // block, 40)
    weight = PackedWeight.of(Codes(codes, zeros, scales, bits), torch.float32, card.device)
    expected = (codes.float() - zeros.repeat_interleave(block, 0)) * scales.repeat_interleave(block, 0)
    assert distance(card.packed_linear(torch.eye(256).to("hpu"), weight), expected) < 1e-3
