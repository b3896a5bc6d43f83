"""What the backend relies on in the device, its two modes, its graphs and its collectives."""

import contextlib
import gc
import os
import re

import pytest
import torch
import torch.distributed as dist

from gaudi_models.runtime.backends.compiler import RegionCompiler
from gaudi_models.runtime.parallel.group import join_ranks

lazy, eager = pytest.mark.card(mode="lazy"), pytest.mark.card(mode="eager")


def numbers(*values):
    return torch.tensor(values, dtype=torch.float32).to("hpu")


def counted(card, function):
    """`function` as a graph, and the list that grows whenever its Python runs."""
    calls = []

    def step(*args):
        calls.append(None)
        return function(*args)

    return card.bridge.hpu.wrap_in_hpu_graph_func(step), calls


def test_the_variable_sets_the_mode_and_only_lazy_mode_has_graphs(card):
    assert card.bridge.lazy == (os.environ["PT_HPU_LAZY_MODE"] == "1") == (card.options.hpu_mode == "lazy")
    # Older releases lack the name in eager mode, and newer ones refuse the capture.
    with contextlib.nullcontext() if card.bridge.lazy else pytest.raises((AttributeError, RuntimeError)):
        card.bridge.hpu.wrap_in_hpu_graph_func(lambda x: x * 2)(numbers(1))


def test_the_release_and_the_generation_can_be_read(card):
    assert re.match(r"\d+\.\d+", card.bridge.release)
    assert card.bridge.generation in ("GAUDI", "GAUDI2", "GAUDI3")
    assert numbers(1).device.type == "hpu"


def test_memory_figures_follow_an_allocation(card):
    card.synchronize()
    before = card.memory()
    block = torch.ones(2**24, device="hpu")
    card.synchronize()
    after = card.memory()
    assert after.allocated - before.allocated >= block.numel() * 4
    assert after.allocated <= after.peak <= after.total


def test_a_dropped_module_frees_its_weights(card):
    def allocated():
        gc.collect()
        card.synchronize()
        return card.memory().allocated

    before, layer = allocated(), torch.nn.Linear(2048, 2048, bias=False, device="hpu")
    assert layer(torch.zeros(1, 2048, device="hpu")).cpu().sum() == 0
    size = allocated() - before
    del layer
    assert allocated() - before < size / 2


def test_a_new_shape_counts_as_a_compilation_and_a_known_one_does_not(card):
    """In eager mode only a compiled region counts, and a single op does not."""

    def step(x):
        return x * x + x

    def compilations(length):
        x = torch.ones(length).to("hpu")
        card.synchronize()
        before = card.bridge.compiled_shapes()
        assert (step(x) if card.bridge.lazy else compiler.run(step, x)).cpu().sum() == 2 * length
        return card.bridge.compiled_shapes() - before

    compiler = RegionCompiler("hpu_backend", static=True)
    assert compilations(1237) > 0
    assert compilations(1237) == 0
    assert compilations(1238) > 0


@lazy
def test_a_replay_runs_no_python_and_sees_new_values(card):
    graph, calls = counted(card, lambda x: x * 2)
    assert [graph(numbers(value, 1)).tolist() for value in (1, 2, 3)] == [[2, 2], [4, 2], [6, 2]]
    assert len(calls) == 1


@lazy
def test_a_graph_overwrites_its_first_inputs_and_reuses_its_output(card):
    graph, _ = counted(card, lambda x: x * 2)
    first_input = numbers(1)
    first_output = graph(first_input)
    assert graph(numbers(5)) is first_output
    assert (first_input.tolist(), first_output.tolist()) == ([5], [10])


@lazy
def test_the_cache_key_is_shapes_view_history_and_python_values(card):
    graph, calls = counted(card, lambda x, shift: x + shift)
    whole = numbers(1, 2, 3, 4)
    for args, captures in (
        ((numbers(1, 2), 0), 1),
        ((numbers(3, 4), 0), 0),
        ((numbers(3, 4).bfloat16(), 0), 0),
        ((whole[2:].clone(), 0), 0),
        ((numbers(1, 2, 3), 0), 1),
        ((whole[:2], 0), 1),
        ((whole[2:], 0), 1),
        ((numbers(1, 2), -1), 1),
        ((numbers(1, 2), -2), 0),  # the two have one hash
    ):
        calls.clear()
        graph(*args)
        assert len(calls) == captures, args


@lazy
def test_a_graph_writes_a_cache_by_index_and_reads_its_front_across_a_step_mark(card):
    cache = torch.zeros(8, device="hpu")
    card.flush()

    def step(slot, value):
        cache.index_copy_(0, slot.long(), value)
        card.flush()
        return cache[:4] * 1

    graph, calls = counted(card, step)
    found = [graph(card.upload([slot]), numbers(slot + 1)).tolist() for slot in range(3)]
    assert found == [[1, 0, 0, 0], [1, 2, 0, 0], [1, 2, 3, 0]]
    cache.zero_()  # between requests, outside the graph
    card.flush()
    assert graph(card.upload([1]), numbers(9)).tolist() == [0, 9, 0, 0]
    assert len(calls) == 1


@eager
def test_a_compiled_region_updates_its_input_in_place(card):
    compiler = RegionCompiler("hpu_backend", True, {"keep_input_mutations": True, "force_static_compile": True})
    cache = torch.zeros(4, device="hpu")

    def step(cache, slot, value):
        cache.index_copy_(0, slot, value)
        return cache + torch.arange(4, device=cache.device)

    found = [compiler.run(step, cache, card.upload([slot]).long(), numbers(10)).tolist() for slot in range(2)]
    assert found == [[10, 1, 2, 3], [10, 11, 2, 3]]
    assert (cache.tolist(), compiler.graph_count) == ([10, 10, 0, 0], 1)


@eager
def test_a_compiled_region_can_split_a_tensor(card):
    def step(x):
        first, second = x.split([1, 2])
        return first + second

    assert RegionCompiler("hpu_backend", static=True).run(step, numbers(1, 2, 3)).tolist() == [3, 4]


@pytest.mark.card(ranks=2)
def test_hccl_sums_gathers_and_broadcasts(card):
    group = join_ranks(card)
    assert dist.get_backend() == "hccl"
    assert group.sum(numbers(1, group.rank).bfloat16()).tolist() == [2, 1]
    assert group.concatenate(numbers(*[group.rank] * (group.rank + 1)), [1, 2]).tolist() == [0, 1, 1]
    assert group.agree(card.upload([7 + group.rank])).tolist() == [7]


@pytest.mark.card(ranks=2)
def test_the_fast_path_holds_a_collective(card):
    group = join_ranks(card)

    def step(x):
        return group.sum(x * (group.rank + 1)) + 1

    if card.bridge.lazy:
        fast, _ = counted(card, step)
    else:
        fast = torch.compile(step, backend="hpu_backend", fullgraph=True)
    assert [fast(numbers(value)).tolist() for value in (1, 2, 3)] == [[4], [7], [10]]


@lazy
def test_without_the_tensor_cache_a_replay_changes_its_own_inputs(card):
    graph = card.bridge.hpu.wrap_in_hpu_graph_func(lambda x: x.add_(1) * 2, disable_tensor_cache=True)
    first, second = numbers(1), numbers(10)
    assert [graph(each).item() for each in (first, second, second)] == [4, 22, 24]
    assert (first.item(), second.item()) == (2, 12)
