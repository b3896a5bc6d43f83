"""Generated inputs reach the sizes at which code branches or overflows, and the report says which."""

import re
from dataclasses import replace

import pytest
import transformers

from gaudi_models.base.request import Request
from gaudi_models.inputs.text import load_tokenizer
from gaudi_models.report.edges import edge_lines
from gaudi_models.suite.cases import edges
from gaudi_models.suite.cases.case import AXES, Case
from gaudi_models.suite.cases.generated import generated_requests, seeded_texts
from gaudi_models.suite.cases.platform import Platform
from gaudi_models.suite.cases.selection import Selection
from gaudi_models.suite.cases.workloads import FRESH, GENERATED
from gaudi_models.suite.evidence import Evidence
from gaudi_models.suite.gates.outputs.gate import spelt_out
from gaudi_models.suite.results import Outcome, Result, Run, Status
from gaudi_models.suite.samples.specs import CORE, ODD, TINY
from gaudi_models.triage.shrink import shrink

FAULTS = "tests.suite.edge_faults"
NEAR = Case(TINY["llama"], "eager", False, "none", dtype="float32", workload="edges")
# These change nothing that a model computes from given tokens.
IDLE = re.compile(r"initializer_range|use_cache|pretraining_tp|output_router_logits|use_bidirectional|.*_token_id")
# Our models refuse any other value of these.
REFUSED = {"gemma3_text": ["attn_logit_softcapping"], "deepseek_v2": ["norm_topk_prob"]}


def requests_of(case, seed=0, positions=None):
    checkpoint = case.spec.files()
    texts = seeded_texts(checkpoint, load_tokenizer(checkpoint), GENERATED[case.workload], positions, is_tiny=True)
    return generated_requests(Platform(seed=seed).scenario(case), checkpoint, texts, 2)


@pytest.mark.parametrize(
    ("fault", "case"),
    [
        ("rows_wrap_after_32", NEAR),
        ("the_129th_step_reads_token_0", NEAR),
        ("padding_found_by_its_id", NEAR),
        pytest.param("token_ids_in_16_bits", replace(NEAR, spec=ODD["llama"]), marks=pytest.mark.nightly),
    ],
)
def test_a_fault_that_needs_an_edge_fails_there(suite, fault, case):
    assert suite.with_fault(f"{FAULTS}:{fault}").check_outputs(case).status is Status.REGRESSION


@pytest.mark.parametrize(
    ("fault", "need"),
    [
        ("the_129th_step_reads_token_0", "129 new tokens"),
        pytest.param("rows_wrap_after_32", "a batch of 33", marks=pytest.mark.nightly),
    ],
)
def test_generated_inputs_shrink_to_the_edge(suite, fault, need):
    faulty = suite.with_fault(f"{FAULTS}:{fault}")
    scenario = spelt_out(suite.scenario(NEAR), suite.references, suite.workers)
    shrunk = shrink(scenario, faulty.check_outputs(NEAR), lambda each: faulty.judge(each, False), print)
    assert need in shrunk.needs
    assert len(shrunk.scenario.requests) == 1


def test_only_the_fresh_inputs_follow_the_seed_and_their_commands_name_it():
    fresh = replace(NEAR, workload=FRESH)
    assert requests_of(NEAR, 1) == requests_of(NEAR, 2) != requests_of(replace(NEAR, attention="flash"), 1)
    assert requests_of(fresh, 1) == requests_of(fresh, 1) != requests_of(fresh, 2)
    assert "--seed 7" in Platform(seed=7).selector(fresh)
    assert "--seed 7" in Platform(seed=7).triage_command(fresh)
    assert not any(case.workload == FRESH for case in Selection().output_cases())
    assert any(case.workload == FRESH for case in Selection(nightly=True).output_cases())


@pytest.mark.parametrize("workload", GENERATED)
def test_every_case_has_the_largest_sizes_of_its_reach(workload):
    requests, reach = requests_of(replace(NEAR, workload=workload)), GENERATED[workload]
    widest = max(requests, key=lambda request: len(request.prompts))
    assert len(set(map(tuple, widest.prompts))) == reach.rows
    assert max(request.max_new_tokens for request in requests) == reach.steps
    assert max(len(prompt) for request in requests for prompt in request.prompts) == reach.length


@pytest.mark.parametrize("positions", [4, 9, 32, 131])
def test_no_request_passes_a_models_last_position(positions):
    for seed in range(20):
        requests = requests_of(replace(NEAR, workload=FRESH), seed, positions)
        assert max(request.prompt_width + request.max_new_tokens for request in requests) == positions


def test_the_default_run_has_every_setting_and_core_checkpoint_at_the_edges():
    cases = [case for case in Selection().output_cases() if case.workload in GENERATED]
    assert {case.spec for case in cases} >= {specs[family] for family in CORE for specs in (TINY, ODD)}
    for dtype in ("float32", "bfloat16"):
        cells = {(case.attention, case.reuse_cache, case.bucketing) for case in cases if case.dtype == dtype}
        assert len(cells) == 5 * len(AXES["attention"])


@pytest.mark.parametrize("family", ODD)
def test_an_odd_checkpoint_has_no_setting_at_its_default(family):
    usual = transformers.CONFIG_MAPPING[family]().to_dict()
    own = transformers.AutoConfig.from_pretrained(ODD[family].files().folder).to_dict()
    settings = usual.keys() - transformers.PretrainedConfig().to_dict().keys()
    assert [key for key in sorted(settings) if own[key] == usual[key] and not IDLE.match(key)] == REFUSED.get(
        family, []
    )


def test_the_report_names_the_edges_that_no_case_reached():
    def result(*requests):
        answers = [[[7] * request.max_new_tokens for _ in request.prompts] for request in requests]
        found = edges.edges_of({edges.BATCH: [1, 2, 3, 4], edges.STEPS: [1, 2]}, edges.sent_by(requests, answers))
        return Result.of("case", "outputs", Outcome(Status.PASS, "", evidence=Evidence(edges=found)))

    results = [result(Request([[5, 6]], 1), Request([[5]], 2)), result(Request([[5]] * 3, 1))]
    batch, steps, order = edge_lines(Run("", 0, "cpu", "", {}, results))
    assert (batch, steps) == ("rows in a batch: 2 of 4, up to 3; not 2, 4", "new tokens: 2 of 2, up to 2")
    assert order.startswith("orders of requests: 1 of 4; not back to an earlier batch size")
