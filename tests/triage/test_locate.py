import contextlib
from dataclasses import replace

import pytest

from gaudi_models.base.request import Request
from gaudi_models.engines.protocol import EngineChoice
from gaudi_models.suite.cases.case import Case
from gaudi_models.suite.cases.platform import Platform
from gaudi_models.suite.evidence import Departure
from gaudi_models.suite.results import Status
from gaudi_models.suite.samples.specs import CORE, SMALL, TINY
from gaudi_models.suite.session import Suite
from gaudi_models.triage.locate.alignment import RequestRows, Span
from gaudi_models.triage.locate.locator import locate

nightly = pytest.mark.nightly
LLAMA, MOE = Case(TINY["llama"]), Case(TINY["qwen2_moe"])


def located(suite, case, fault=None):
    name = fault and (fault if ":" in fault else f"tests.triage.faults:{fault}")
    faulty = suite.with_fault(name)
    outcome = faulty.check_outputs(case)
    assert outcome.status is (Status.REGRESSION if fault else Status.PASS), outcome.summary
    return locate(faulty, suite.scenario(case), outcome)


@pytest.mark.parametrize(
    ("fault", "case", "layer", "operation"),
    [
        ("tests.faults:causal_flag_forgets_padding", replace(LLAMA, attention="flash_causal"), 0, "attention mask"),
        ("relu_in_layer_1", LLAMA, 1, "activation"),
        ("routing_normalised_in_layer_2", MOE, 2, "routing weights"),
        pytest.param("values_halved_in_the_kernel", LLAMA, 0, "attention's sum of values", marks=nightly),
        pytest.param("rope_turns_backwards", LLAMA, 0, "RoPE on the queries", marks=nightly),
        pytest.param("epsilon_of_layer_1", LLAMA, 1, "post-attention norm", marks=nightly),
        pytest.param("worst_experts_chosen", MOE, 1, "routing weights", marks=nightly),
        pytest.param("routed_experts_of_layer_2", MOE, 2, "routed experts", marks=nightly),
        pytest.param("head_too_large", LLAMA, None, "lm_head", marks=nightly),
    ],
    ids=lambda value: getattr(value, "id", None),
)
def test_the_first_operation_is_named(suite, fault, case, layer, operation):
    assert located(suite, case, fault).departure == Departure(layer, operation, "prefill", [0])


@pytest.mark.parametrize(
    ("fault", "family", "operation"),
    [("up_proj_of_layer_1_on_rank_1", "llama", "up_proj"), ("shared_key_head_on_rank_1", "gemma", "k_proj")],
)
def test_the_rank_is_named(suite, fault, family, operation):
    location = located(suite, Case(TINY[family], world_size=2), fault)
    assert location.departure == Departure(1, operation, "prefill", [1])
    assert [each.error > each.limit for each in location.by_layer] == [False, True]


@pytest.mark.parametrize(
    "case",
    [
        MOE,
        pytest.param(Case(TINY["mistral"], "flash_causal", workload="long"), marks=nightly),
        pytest.param(replace(MOE, world_size=8), marks=nightly),
        pytest.param(replace(LLAMA, world_size=4, dtype="float32"), marks=nightly),
        pytest.param(replace(MOE, fp8="maxabs_hw", flash_fp8=True), marks=nightly),
    ],
    ids=lambda case: case.id,
)
def test_a_healthy_run_departs_nowhere(suite, case):
    location = located(suite, case)
    assert location.summary.startswith("no operation departs")
    assert len(location.by_layer) == suite.references.checkpoint(case.spec).num_layers


def test_a_fault_of_graphs_is_said_to_vanish(suite):
    case = replace(LLAMA, fast_path="graphs", hpu_mode="lazy", emulated_card="gaudi2")
    location = located(suite, case, "graph_replays_a_stale_position")
    assert (location.vanishes, location.departure) == (True, None)
    assert "suspect graphs" in location.summary


@nightly
@pytest.mark.usefixtures("real_weights")
def test_a_deep_layer_of_real_weights(suite):
    location = located(suite, Case(SMALL["llama"]), "scale_of_layer_17")
    assert location.departure == Departure(17, "attention scores", "prefill", [0])


@pytest.mark.parametrize("world_size", [1, pytest.param(2, marks=nightly)])
def test_another_engine(suite, world_size):
    with contextlib.closing(
        Suite(replace(suite.settings, platform=Platform(engine=EngineChoice("transformers"))))
    ) as stock:
        location = located(stock, Case(TINY["mistral"], world_size=world_size).plain(), "stock_scale_of_layer_1")
    assert location.departure == Departure(1, "attention scores", "prefill", list(range(world_size)))


def test_rows_are_followed_through_padding_on_both_sides():
    rows = RequestRows(Request([[7, 7], [1, 2, 3]], 4, pad_token_id=7))
    assert rows.follow([[7, 7, 7, 7], [1, 2, 3, 7]]) == [Span(0, 0, range(2), 1, 2), Span(1, 1, range(3), 0, 3)]
    assert rows.follow([[5], [6]]) == [Span(0, 0, range(2, 3), 0, 1), Span(1, 1, range(3, 4), 0, 1)]


def test_rows_are_followed_one_at_a_time_with_no_cache():
    rows = RequestRows(Request([[4, 5], [1, 2, 3]], 2))
    spans = [rows.follow([tokens])[0] for tokens in ([4, 5], [4, 5, 9], [1, 2, 3], [1, 2, 3, 9])]
    assert [(span.row, span.positions.stop, span.new) for span in spans] == [(0, 2, 2), (0, 3, 1), (1, 3, 3), (1, 4, 1)]


@nightly
@pytest.mark.parametrize("family", [family for family in TINY if family not in CORE])
def test_the_layer_is_named_in_each_family_outside_the_core(suite, family):
    found = located(suite, Case(TINY[family], dtype="float32"), "o_proj_of_layer_1")
    assert (departure := found.departure), found.summary
    assert (departure.layer, "o_proj" in departure.operation) == (1, True), departure
