"""Where the emulator is harsher than a card."""

from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from gaudi_models.contract.tensors import distance, plain_attention, put, qkv, triangle
from gaudi_models.errors import DeviceError
from gaudi_models.runtime import emulator
from gaudi_models.runtime.backends.hpu import bridge
from gaudi_models.runtime.emulator.card import CARD, CardError
from gaudi_models.runtime.parallel.group import join_ranks

pytestmark = pytest.mark.card(emulated=True, mode="lazy")

MIXES = {
    "add": lambda x, host: x + host,
    "mask": lambda x, host: x.masked_fill(host > 0, 0),
    "index": lambda x, host: x[host.long()],
    "list": lambda x, host: torch.cat([x, host]),
    "keyword": lambda x, host: torch.where(x > 0, x, other=host),
    "made without a device": lambda x, host: x + torch.arange(4),
    "brought back": lambda x, host: x + x.cpu(),
    "into a host number": lambda x, host: torch.zeros(()).add_(x.sum()),
}
UNCAPTURABLE = {
    "item": lambda x: x[0].item(),
    "tolist": lambda x: x.tolist(),
    "cpu": lambda x: x.cpu(),
    "to": lambda x: x.to("cpu"),
    "branch": lambda x: 1 if x.sum() > 0 else 0,
    "nonzero": lambda x: x.nonzero(),
    "unique": lambda x: x.unique(),
    "where": lambda x: torch.where(x > 0),
    "boolean index": lambda x: x[x > 0],
    "slice bound": lambda x: x[: x.int()[0]],
    "size": lambda x: torch.arange(x.int()[0], device="hpu"),
    "view in place": lambda x: x[:2].zero_(),
}


@pytest.mark.parametrize("how", MIXES)
def test_a_host_tensor_cannot_meet_the_cards(card, how):
    with pytest.raises(CardError, match="found host tensors"):
        MIXES[how](torch.ones(4, device="hpu"), torch.ones(4))


def test_placement_survives_views_parameters_and_modules(card):
    x = torch.ones(2, 2).to("hpu")
    layer = torch.nn.Linear(2, 2).to("hpu")
    stay = (x.T[0], torch.nn.Parameter(x), torch.zeros_like(x), x.new_tensor([1]), layer(x), x * torch.tensor(2))
    leave = (x.cpu(), x.to(torch.ones(1)), torch.zeros_like(x, device="cpu"), torch.empty(2, 2).copy_(x))
    assert {each.device.type for each in stay} == {"hpu"}
    assert {each.device.type for each in leave} == {"cpu"}
    with pytest.raises(TypeError, match="numpy"):
        x.numpy()


@pytest.mark.card(mode="eager")
def test_placement_holds_inside_a_compiled_region(card):
    with pytest.raises(CardError, match="found host tensors"):
        torch.compile(lambda x: x + torch.arange(4), backend="hpu_backend")(torch.ones(4, device="hpu"))


@pytest.mark.parametrize("what", UNCAPTURABLE)
def test_a_capture_refuses_what_a_replay_would_get_wrong(card, what):
    UNCAPTURABLE[what](torch.ones(4, device="hpu"))
    with pytest.raises(CardError, match="while a graph is captured"):
        card.bridge.hpu.wrap_in_hpu_graph_func(UNCAPTURABLE[what])(torch.ones(4, device="hpu"))


def test_a_graph_freezes_python_state_and_stops_capturing_at_max_graphs(card):
    state = {"shift": 1}
    graph = card.bridge.hpu.wrap_in_hpu_graph_func(lambda x: x + state["shift"], max_graphs=1)
    for length in (1, 2):
        graph(torch.zeros(length, device="hpu"))
    state["shift"] = 5
    assert [graph(torch.zeros(length, device="hpu")).tolist() for length in (1, 2)] == [[1], [5, 5]]
    with pytest.raises(CardError, match="on the host"):
        graph(torch.zeros(1))


def test_lazy_mode_has_no_compile_and_no_int64(card):
    with pytest.raises(Exception, match="needs eager mode"):
        torch.compile(lambda x: x + 1, backend="hpu_backend")(torch.ones(4, device="hpu"))
    with pytest.raises(CardError, match="int32"):
        torch.tensor([2**40], device="hpu")


def test_the_card_runs_out_of_memory(card):
    CARD.capacity = CARD.in_use + 1000
    with pytest.raises(CardError, match="out of memory"):
        torch.ones(1000, device="hpu")


def test_attention_refuses_what_is_unconfirmed(card):
    apply, (q, k, v) = card.bridge.attention.apply, put("bfloat16", *qkv())
    mask = torch.zeros(2, 1, 32, 32, device="hpu")
    for arguments, reason in (
        ((q, k, v, mask.bfloat16(), 0.0, True), "cannot be combined"),
        ((q, k, v, mask), "of q's dtype"),
        ((q, k.float(), v), "all bf16"),
        ((q.half(), k.half(), v.half()), "all bf16"),
        ((q, k, v, None, 0.0, True, None, "None", True, torch.tensor([32, 9], device="hpu")), "int32"),
    ):
        with pytest.raises(CardError, match=reason):
            apply(*arguments)
    with pytest.raises(TypeError, match="keyword"):
        apply(q, k, v, is_causal=True)


def test_attention_leaves_junk_at_padded_rows_and_nan_under_minus_infinity(card):
    apply, tensors = card.bridge.attention.apply, put("float32", *qkv(64, 64))
    out = apply(*tensors, None, 0.0, True, None, "None", True, card.upload([64, 9]), "left").cpu()
    assert out[1, :, :55].abs().amax(-1).min() > 1000
    assert apply(*tensors, triangle(64, 64).float().log()[None, None].to("hpu")).isnan().any()


def test_release_1_19_ignores_the_word_fp32_and_takes_13_arguments(card):
    emulator.install("gaudi2", "1.19.0")
    tensors = qkv(lift=128)
    arguments = (*put("bfloat16", *tensors), None, 0.0, True, None, "fp32", True, None, "left", False, False)
    assert distance(card.bridge.attention.apply(*arguments), plain_attention(*tensors, triangle(32, 32))) > 0.4
    with pytest.raises(TypeError, match="13 arguments"):
        card.bridge.attention.apply(*arguments, (8, 0))


def test_the_other_ops_refuse_what_is_unconfirmed(card):
    x, table = torch.ones(1, 2, 3, 8, device="hpu"), torch.ones(1, 1, 3, 8, device="hpu")
    with pytest.raises(CardError, match="outside the table"):
        card.bridge.rope.apply(x, table, table, torch.tensor([[1, 2, 3]], device="hpu"))
    with pytest.raises(CardError, match="3 to 5 dimensions"):
        card.bridge.rms_norm.apply(x[0, 0], x[0, 0, 0], 1e-6)
    weights, routing = [torch.ones(8, 8, device="hpu")] * 2, torch.zeros(3, 1, dtype=torch.int64, device="hpu")
    with pytest.raises(CardError, match="inclusive"):
        torch.ops.hpu.mixture_of_experts(x[0, 0], routing, routing.float(), *[weights] * 3, True, "silu", 0, 2)


def test_a_card_that_is_being_reset_is_tried_again(card):
    busy = RuntimeError("Device acquire failed")
    with patch.object(bridge, "_OPEN_PAUSE_SECONDS", 0), patch.object(card.bridge.hpu, "get_device_name") as opening:
        opening.side_effect = [busy, busy, "GAUDI2"]
        assert bridge.Bridge().generation == "GAUDI2"
        opening.side_effect = busy
        with patch.object(bridge, "_OPEN_SECONDS", 0), pytest.raises(DeviceError, match="is it in use"):
            bridge.Bridge()


@pytest.mark.card(ranks=2)
def test_hccl_refuses_a_host_tensor(card):
    join_ranks(card)
    with pytest.raises(CardError, match="host tensor"):
        dist.all_reduce(torch.ones(2))
