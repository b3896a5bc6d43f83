"""Gaudi's own kinds of fault, planted in the backend and met by ordinary cases on the emulated card."""

import re
from dataclasses import replace

import pytest

from gaudi_models.suite.cases.case import Case
from gaudi_models.suite.cases.platform import Platform
from gaudi_models.suite.results import Status
from gaudi_models.suite.samples.specs import SMALL, TINY


def emulated(spec, *args, **axes):
    return Case(spec, *args, **{"hpu_mode": "lazy", "emulated_card": "gaudi2"} | axes)


def assert_red(outcome, reason):
    assert outcome.status is Status.REGRESSION, outcome.summary
    assert re.search(reason, outcome.summary), outcome.summary


@pytest.fixture
def release(suite, monkeypatch):
    def choose(version):
        monkeypatch.setattr(suite, "settings", replace(suite.settings, platform=Platform(emulated_release=version)))

    return choose


@pytest.mark.parametrize(
    ("fault", "case", "reason"),
    [
        ("default_softmax", emulated(TINY["qwen2_moe"]), "KL"),
        ("causal_flag_without_lengths", emulated(TINY["llama"], "flash_causal"), "first bad step 1: KL"),
        ("causal_flag_in_decode", emulated(TINY["llama"], "flash_causal"), "first bad step 2: KL"),
        ("a_shape_for_each_prompt", emulated(TINY["gemma"]), "shapes compiled after warm-up: 1, over"),
        ("graph_output_kept", emulated(TINY["gemma"], fast_path="graphs"), "first bad step 2: KL"),
        ("mask_built_on_the_host", emulated(TINY["mistral"]), "found host tensors"),
        ("position_read_in_the_step", emulated(TINY["llama"], fast_path="graphs"), "while a graph is captured"),
    ],
    ids=lambda value: getattr(value, "id", None),
)
def test_outputs(suite, fault, case, reason):
    assert_red(suite.with_fault(f"tests.hpu.faults:{fault}").check_outputs(case), reason)


def test_a_collective_in_a_graph_needs_its_variable(suite):
    suite.close()  # the variable is read once, in a new process
    case = emulated(TINY["llama"], world_size=2, fast_path="graphs")
    assert_red(
        suite.with_fault("tests.hpu.faults:lazy_collectives_off").check_outputs(case), "PT_HPU_ENABLE_LAZY_COLLECTIVES"
    )


def test_counts_stand_in_for_timings(suite):
    case = emulated(TINY["llama"], fast_path="graphs")
    healthy = suite.check_throughput(case)
    assert healthy.status is Status.PASS, healthy.summary
    assert not re.search(r"\d ms|tokens/", healthy.summary + healthy.details)
    assert_red(
        suite.with_fault("tests.hpu.faults:position_read_between_steps").check_throughput(case), "waits for the card"
    )


def test_a_release_without_the_fp32_softmax_gets_plain_attention_and_says_so(suite, release):
    release("1.19.0")
    case = emulated(TINY["qwen2_moe"], "flash_causal")
    outcome = suite.check_outputs(case)
    assert outcome.status is Status.PASS, outcome.summary
    assert "release 1.19.0, FusedSDPA has no fp32 softmax, so bf16 attention is plain torch" in outcome.summary
    assert_red(suite.with_fault("tests.hpu.faults:quirks_unknown").check_outputs(case), "KL")


def test_a_release_that_cannot_take_lengths_gets_its_padding_moved(suite, release):
    release("1.21.0")
    outcome = suite.check_outputs(emulated(TINY["qwen2_moe"], "flash_causal"))
    assert outcome.status is Status.PASS, outcome.summary
    assert "padding is moved to the right" in outcome.summary


@pytest.mark.usefixtures("real_weights")
@pytest.mark.parametrize(
    ("fault", "case"),
    [
        ("default_softmax", emulated(SMALL["qwen2"], fast_path="graphs")),
        ("causal_flag_without_lengths", emulated(SMALL["mistral"], "flash_causal", fast_path="graphs")),
    ],
    ids=["large_scores", "causal_flag_with_padding"],
)
@pytest.mark.nightly
def test_real_weights_are_right_by_default_and_garbage_with_the_bad_call(suite, fault, case):
    assert suite.check_outputs(case).status is Status.PASS
    outcome = suite.with_fault(f"tests.hpu.faults:{fault}").check_outputs(case)
    print(outcome.details)
    assert_red(outcome, "first bad step [12]: KL")
    reference, engine = re.search(r"reference: +(.+)\n +engine: +(.+)", outcome.details).groups()
    assert reference[:20] != engine[:20]
