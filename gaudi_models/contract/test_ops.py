"""What the backend relies on in the other fused ops, and in plain torch on the card."""

import pytest
import torch
import torch.nn.functional as F

from gaudi_models.contract.tensors import DTYPES, distance, drawn, put


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("length", [1, 7])
def test_rope_looks_up_rows_of_any_table_and_an_fp32_table_gives_fp32(card, dtype, length):
    x, angles = drawn("x", 2, length, 4, 64), drawn("angles", 2 * length, 32).repeat(1, 2)
    rows = torch.arange(2 * length).flip(0).view(2, length)
    cos, sin = put("float32", angles.cos()[None, None], angles.sin()[None, None])
    found = card.bridge.rope.apply(put(dtype, x)[0].transpose(1, 2), cos, sin, rows.to("hpu"))
    x, picked = x.transpose(1, 2), angles[rows][:, None]
    assert found.dtype == torch.float32
    assert distance(found, x * picked.cos() + torch.cat((-x[..., 32:], x[..., :32]), -1) * picked.sin()) < 1e-3


@pytest.mark.parametrize(
    ("dtype", "gamma_dtype", "result", "tolerance"),
    [
        ("float32", "float32", "float32", 1e-3),
        ("bfloat16", "bfloat16", "bfloat16", 0.03),
        ("bfloat16", "float32", "float32", 0.03),
    ],
)
def test_rms_norm(card, dtype, gamma_dtype, result, tolerance):
    x, gamma = drawn("x", 2, 3, 96), drawn("gamma", 96) / 2
    found = card.bridge.rms_norm.apply(*put(dtype, x), *put(gamma_dtype, gamma), 0.5)
    assert found.dtype == getattr(torch, result)
    assert distance(found, F.rms_norm(x, [96], gamma, 0.5)) < tolerance


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("bfloat16", 0.05)])
@pytest.mark.parametrize(("tokens", "width"), [(1, 128), (9, 128), (9, 9)])  # a rank's share can be any width
def test_experts_take_views_of_gate_up_and_down_and_an_inclusive_range(card, dtype, tolerance, tokens, width):
    x = drawn("x", tokens, 96)
    gate, up, down = drawn("gate", 4, width, 96) / 8, drawn("up", 4, width, 96) / 8, drawn("down", 4, 96, width) / 16
    chosen, shares = (torch.arange(tokens)[:, None] + torch.tensor([3, 1])) % 4, torch.tensor([[0.5, 0.125]] * tokens)
    every = (F.silu(x @ gate.mT) * (x @ up.mT)) @ down.mT  # [expert, token, hidden]
    expected = (every[chosen, torch.arange(tokens)[:, None]] * shares[..., None]).sum(1)
    lists = [list(stacked.unbind()) for stacked in put(dtype, gate, up, down)]
    [hidden, weights] = put(dtype, x, shares)
    found = torch.ops.hpu.mixture_of_experts(hidden, chosen.to("hpu"), weights, *lists, True, "silu", 0, 3)
    assert distance(found, expected) < tolerance


def test_an_fp32_matmul_keeps_fp32s_precision(card):
    """Plain attention counts on it for large scores, and so do the limits of every fp32 case."""
    a, b = drawn("a", 32, 64) + 1 / 3, drawn("b", 64, 32) + 1 / 3
    assert distance(a.to("hpu") @ b.to("hpu"), (a.double() @ b.double()).float()) < 1e-4


def test_int32_serves_as_an_index(card):
    table, indices = drawn("table", 300, 8), card.upload([299, 0, 7])
    assert distance(F.embedding(indices, table.to("hpu")), table[[299, 0, 7]]) == 0
    assert distance(table.to("hpu").index_select(0, indices), table[[299, 0, 7]]) == 0
    assert ((indices + 5) % 8).tolist() == [0, 5, 4]


def test_mixing_the_host_and_the_card_is_an_error(card):
    with pytest.raises(RuntimeError):
        (torch.ones(4, device="hpu") + torch.ones(4)).cpu()


def test_gelu_is_the_exact_one(card):
    x = torch.linspace(-3, 3, 64)  # The tanh form is off by up to 5e-4 there.
    assert distance(F.gelu(x.to("hpu")), F.gelu(x)) < 1e-4


def test_the_ops_of_a_decode_step_stay_on_the_card(card):
    before, x = card.fallbacks, drawn("logits", 2, 64).to("hpu")
    ordered, order = x.softmax(-1).sort(-1, descending=True)
    chosen = order.gather(-1, (ordered.cumsum(-1) < 0.5).sum(-1, keepdim=True))
    assert (chosen + x.topk(2).indices + x.argmax(-1, keepdim=True)).cpu().shape == (2, 2)
    assert not card.fallbacks - before
