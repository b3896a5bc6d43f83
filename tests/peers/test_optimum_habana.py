"""What the suite finds in optimum-habana on the emulated card, each beside a neighbour that passes.

docs/results.md lists the findings. A test here fails when a new release mends one.
"""

import contextlib
import os
import re
from dataclasses import replace

import pytest

from gaudi_models.engines.protocol import EngineChoice
from gaudi_models.suite.cases.case import Case
from gaudi_models.suite.cases.platform import Platform
from gaudi_models.suite.cases.selection import Selection
from gaudi_models.suite.results import Status
from gaudi_models.suite.samples.specs import SMALL, TINY, custom_spec
from gaudi_models.suite.session import Suite

PYTHON_VARIABLE = "OPTIMUM_HABANA_PYTHON"
FP32 = {"attention": "eager", "reuse_cache": False, "dtype": "float32"}
# Settings under which each tiny checkpoint meets none of the faults.
SOUND = {
    "llama": {},
    "mistral": {"rope_scaling": None, "sliding_window": None},
    "qwen2": {"use_sliding_window": False},
    "qwen2_moe": {"mlp_only_layers": []},
    "gemma": {},
}


@pytest.fixture(scope="module")
def peer(suite):
    python = os.environ.get(PYTHON_VARIABLE) or pytest.fail(f"{PYTHON_VARIABLE} is not set; run make test_peers")
    platform = Platform("hpu-emulated", "lazy", engine=EngineChoice("optimum-habana", os.path.abspath(python)))
    with contextlib.closing(Suite(replace(suite.settings, platform=platform, workloads=("mixed",)))) as other:
        yield other


@pytest.fixture
def judge(peer, make_tiny):
    def run(spec, hpu_mode="lazy", **axes):
        return peer.check_outputs(Case(spec, hpu_mode=hpu_mode, emulated_card="gaudi2", **axes))

    def variant(family, **settings):
        """Named after its settings, since a run keeps one reference for each name."""
        if not settings:
            return TINY[family]
        return replace(custom_spec(str(make_tiny(family, **settings))), label="_".join(settings))

    run.variant = variant
    return run


def assert_passes(outcome):
    assert outcome.status is Status.PASS, outcome.summary


def assert_red(outcome, reason):
    assert outcome.status is Status.REGRESSION, outcome.summary
    assert re.search(reason, outcome.summary), outcome.summary


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen2_moe"])
def test_healthy_cases_pass(judge, family):
    spec = judge.variant(family, **SOUND[family])
    assert_passes(judge(spec, **FP32))
    assert_passes(judge(spec, fast_path="graphs"))


def test_rebound_graph_inputs_and_draws_pass(judge):
    assert_passes(judge(TINY["llama"], reuse_cache=False, fast_path="decode_graphs"))
    assert_passes(judge(TINY["llama"], workload="chat"))


@pytest.mark.usefixtures("real_weights")
def test_the_ordinary_cover_finds_mistrals_causal_flag(peer):
    cases = Selection(("small",), (1,), platform=peer.settings.platform).output_cases()
    wanted = [case for case in cases if case.spec == SMALL["mistral"] and case.workload == "mixed"]
    flagged = next(case for case in wanted if case.attention == "flash_causal")
    outcome = peer.check_outputs(flagged)
    print(flagged.id, outcome.details)
    assert_red(outcome, "row 1, first bad step 1")
    assert_passes(peer.check_outputs(replace(flagged, attention="flash", bucketing="internal")))


@pytest.mark.parametrize(
    ("family", "axes", "reason"),
    [
        ("llama", FP32 | {"bucketing": "external"}, r"request 2, row 3.*ended after 2 tokens \(stop\)"),
        ("llama", {"attention": "flash_causal", "reuse_cache": False, "bucketing": "none"}, "first bad step 1: KL"),
        ("qwen2", {"attention": "eager"}, "first bad step 1: KL"),
        ("qwen2", {"dtype": "float32"}, "the fp32 softmax is for bf16 inputs only"),
        ("gemma", FP32, "first bad step 1: log-probability error"),
        ("gemma", {}, "'torch.Size' object has no attribute 'shape'"),
    ],
    ids=["row_cut", "causal_flag_right_padding", "eager_scores", "fp32_flash", "gemma_norm", "gemma_reuse"],
)
def test_faults_of_an_option(judge, family, axes, reason):
    assert_red(judge(judge.variant(family, **SOUND[family]), **axes), reason)


@pytest.mark.parametrize(
    ("family", "setting", "reason"),
    [
        ("mistral", "rope_scaling", "row 1, first bad step 1:"),
        ("mistral", "sliding_window", "row 1, first bad step 2:"),
        ("qwen2", "use_sliding_window", "row 1, first bad step 21:"),
        ("qwen2_moe", "mlp_only_layers", "row 1, first bad step 1:"),
    ],
    ids=["linear_rope", "mistral_window", "qwen2_window", "mlp_only_layers"],
)
def test_faults_of_a_setting(judge, family, setting, reason):
    others = {name: value for name, value in SOUND[family].items() if name != setting}
    assert_red(judge(judge.variant(family, **others), **FP32), reason)


def test_mistral_crashes_past_its_position_limit(judge):
    assert_red(judge(TINY["mistral"], workload="long"), "no attribute 'max_position_embeddings'")


def test_the_compiled_path_passes(judge):
    assert_passes(judge(TINY["llama"], "eager", fast_path="compile"))


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen2_moe"])
def test_two_cards_pass(judge, family):
    assert_passes(judge(judge.variant(family, **SOUND[family]), world_size=2, fast_path="graphs"))
