"""What vllm-gaudi relies on in a card, beyond what our own backend does."""

import contextlib
import importlib
import math
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F

from gaudi_models.runtime.emulator.card import CARD

eager = pytest.mark.card(mode="eager")


def as_a_guest():
    """A real card knows no difference."""
    return patch.object(CARD, "guest", True)


def module(name):
    return importlib.import_module(f"habana_frameworks.torch.{name}")


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).bfloat16()


def assert_near(found, wanted):
    torch.testing.assert_close(found.cpu().float(), wanted.float(), atol=0.03, rtol=0.03)


def test_the_index_minus_one_is_padding_and_harms_no_other_row(card):
    table, groups = torch.arange(6.0).view(3, 2).to("hpu"), torch.tensor([1, -1, 0]).to("hpu")
    with as_a_guest():
        assert F.one_hot(groups, 2).tolist() == [[0, 1], [0, 0], [1, 0]]
        for found in (F.embedding(groups, table), table.index_select(0, groups)):
            assert (found[::2].tolist(), found.isfinite().all().item()) == ([[2, 3], [0, 1]], True)
        largest = torch.full((3, 2), -math.inf, device="hpu").index_reduce_(0, groups, table, "amax")
        written = torch.zeros(3, 2, device="hpu").index_copy_(0, groups, table)
    assert largest[:2].tolist() == written[:2].tolist() == [[4, 5], [0, 1]]


def test_a_token_past_the_vocabulary_harms_no_other_row(card):
    with as_a_guest():
        assert F.embedding(torch.tensor([7, 1]).to("hpu"), torch.eye(3).to("hpu"))[1].tolist() == [0, 1, 0]


def test_a_mask_may_hold_long_runs_of_minus_infinity(card):
    q, k, v = random(1, 2, 128, 32), random(1, 2, 512, 32), random(1, 2, 512, 32).flip(2)
    mask = torch.zeros(1, 1, 128, 512).bfloat16()
    mask[..., 128:384] = -math.inf
    with as_a_guest():
        found = module("hpex.kernels").FusedSDPA.apply(*(each.to("hpu") for each in (q, k, v, mask)), 0.0, False)
    assert_near(found, F.scaled_dot_product_attention(q.float(), k.float(), v.float(), mask.float()))


def test_an_fp32_out_keeps_the_sums_of_a_bf16_product(card):
    left, right = (torch.tensor(each).bfloat16().to("hpu") for each in ([[2048, 1]], [[1], [1]]))
    with as_a_guest():
        assert torch.matmul(left, right, out=torch.empty(1, 1, device="hpu")).item() == 2049


def test_the_norm_takes_a_flat_batch_and_an_index_may_be_on_the_host(card):
    x = random(5, 64)
    with as_a_guest():
        found = module("hpex.normalization").FusedRMSNorm.apply(x.to("hpu"), torch.ones(64).bfloat16().to("hpu"), 1e-6)
        assert_near(found[torch.tensor([4, 0])], F.rms_norm(x.float(), (64,))[[4, 0]])


def test_the_card_can_be_the_default_device_and_has_generators(card):
    with torch.device("hpu"):
        assert (torch.zeros(2).device.type, torch.zeros(2, device="cpu").device.type) == ("hpu", "cpu")
    generators = [torch.Generator(device="hpu").manual_seed(seed) for seed in (1, 1, 2)]
    first, again, other = (torch.empty(8, device="hpu").exponential_(generator=each).tolist() for each in generators)
    assert first == again != other
    assert isinstance(generators[0], torch.Generator)


def test_host_memory_can_be_pinned(card):
    for pinned in (torch.tensor([1, 2], device="cpu", pin_memory=True), torch.tensor([1, 2]).pin_memory()):
        assert pinned.to("hpu", non_blocking=True).tolist() == [1, 2]


def test_a_copy_on_another_stream_is_ready_after_its_event(card):
    x, side, ready = torch.ones(4, device="hpu") * 3, torch.hpu.Stream(), torch.hpu.Event()
    usual = torch.hpu.current_stream()
    with torch.hpu.stream(side):
        side.wait_stream(usual)
        copy = x.to("cpu", non_blocking=True)
        ready.record()
    ready.synchronize()
    free, total = torch.hpu.mem_get_info()
    assert (copy.tolist(), 0 < free < total) == ([3] * 4, True)


@eager
def test_a_region_that_was_only_compiled_needs_no_compiling_to_run(card):
    region = torch.compile(lambda x: x.unflatten(0, (-1, 2)) * 2, backend="hpu_backend", dynamic=False, fullgraph=True)
    counts = []
    for length, only_compiles in ((6, True), (6, True), (6, False), (8, False)):
        x, setting = torch.ones(length).to("hpu"), module("internal.bridge_config").env_setting
        with (
            setting("PT_COMPILE_ONLY_MODE", True) if only_compiles else contextlib.nullcontext(),
            module("hpu.metrics").metric_localcontext("graph_compilation") as metric,
        ):
            found = region(x)
            card.synchronize()
        counts.append(metric.stats()[0][1] > 0)
        assert only_compiles or found.cpu().sum() == 2 * length
    assert counts == [True, False, False, True]


def test_attention_in_parts_merges_by_its_maxima_and_sums(card):
    q, k, v = random(1, 4, 32, 32), random(1, 2, 128, 32), random(1, 2, 128, 32).flip(2)
    wrapper, parts = module("hpex.kernels.FusedSDPA"), []
    for keys in (slice(64), slice(64, None)):
        inputs = wrapper.gqa_input_reshape_fwd(*(x.to("hpu") for x in (q, k[:, :, keys], v[:, :, keys])), None)
        found = torch.ops.hpu.sdpa_recomp_fwd(*inputs, 0.0, 32**-0.5, False, True, "None", None, "right")
        parts.append([wrapper.gqa_output_reshape(each).cpu().float() for each in found[:3]])
    shares = torch.stack([largest.exp() / inverse for _, largest, inverse in parts])
    merged = (torch.stack([part[0] for part in parts]) * shares).sum(0) / shares.sum(0)
    assert_near(merged, F.scaled_dot_product_attention(q.float(), k.float(), v.float(), enable_gqa=True))


@pytest.mark.card(board="HL-3")
def test_the_block_kernels_give_one_softmax_over_a_rows_blocks(card):
    scores, groups = random(4, 2, 2, 1, 128), torch.tensor([1, 0, 1, -1]).to("hpu")  # [blocks, ..., keys]
    bias = torch.zeros(4, 1, 1, 1, 128).bfloat16().to("hpu")
    powers, largest, sums = torch.ops.hpu.block_softmax(scores.to("hpu"), bias, groups)
    weights = (powers * torch.ops.hpu.block_softmax_adjustment(largest, sums, groups, 2, [4, 2, 2, 1, 1])).cpu()
    for blocks in ([1], [0, 2]):
        wanted = torch.cat(list(scores[blocks].float()), -1).softmax(-1)
        assert_near(torch.cat(list(weights[blocks]), -1) * 128, wanted * 128)
