"""Each gate against a planted fault, through ordinary cases."""

import re

import pytest

from gaudi_models.suite.cases.case import Case
from gaudi_models.suite.cases.selection import QUICK_EVAL_ROWS
from gaudi_models.suite.results import Status
from gaudi_models.suite.samples.specs import SMALL, TINY

nightly = pytest.mark.nightly


@pytest.mark.parametrize(
    ("fault", "case", "reason"),
    [
        ("scores_rounded_to_bf16", Case(TINY["qwen2_moe"]), "KL"),
        ("causal_flag_forgets_padding", Case(TINY["llama"], "flash_causal"), "row 1, first bad step 1: KL"),
        ("scale_six_percent_off", Case(TINY["gemma"]), "KL|attention scores of every layer"),
        ("norm_epsilon_doubled", Case(TINY["mistral"], dtype="float32"), "log-probability error"),
        ("stop_token_missed", Case(TINY["llama"]), "request 2, row 1.*ended after 32 tokens"),
        ("sampler_too_cold", Case(TINY["llama"], workload="chat"), "lean to likely tokens"),
        ("generation_prompt_missing", Case(TINY["gemma"], workload="chat"), "prompt ids differ"),
        ("cache_never_reused", Case(TINY["llama"]), "cache allocations: 1, over the limit of 0"),
        ("warm_up_skipped", Case(TINY["gemma"], fast_path="decode_graphs"), "graphs captured or compiled"),
        ("layer_raises", Case(TINY["llama"]), "rank 0 raised RuntimeError: planted"),
        ("needless_collective", Case(TINY["llama"], world_size=2), "collectives per token"),
    ],
    ids=lambda value: getattr(value, "id", None),
)
def test_outputs(suite, fault, case, reason):
    outcome = suite.with_fault(f"tests.faults:{fault}").check_outputs(case)
    assert outcome.status is Status.REGRESSION, outcome.summary
    assert re.search(reason, outcome.summary)


@pytest.mark.parametrize("workload", ["mixed", "edges"])
def test_a_failure_shows_row_step_figure_limit_and_both_texts(suite, workload):
    case = Case(TINY["llama"], "flash_causal", workload=workload)
    outcome = suite.with_fault("tests.faults:causal_flag_forgets_padding").check_outputs(case)
    assert re.search(r"row \d, first bad step \d+: .*KL [\d.]+ is over the limit of [\d.]+", outcome.summary)
    assert (outcome.summary in outcome.details, "\ufffd" in outcome.details) == (False, False)
    assert re.search(r"reference: +['\"].+\n +engine: +['\"].+", outcome.details)


@nightly
@pytest.mark.usefixtures("real_weights")
@pytest.mark.parametrize("attention", ["eager", "flash"])
def test_large_scores_rounded_to_bf16_on_four_ranks(suite, attention):
    outcome = suite.with_fault("tests.faults:scores_rounded_to_bf16").check_outputs(
        Case(SMALL["qwen2_moe"], attention, world_size=4)
    )
    assert outcome.status is Status.REGRESSION
    assert "first bad step 1: KL" in outcome.summary


@pytest.mark.usefixtures("eval_data")
def test_lm_eval(suite):
    outcome = suite.with_fault("tests.faults:bos_missing").check_scores(Case(TINY["gemma"], eval_rows=QUICK_EVAL_ROWS))
    assert outcome.status is Status.REGRESSION
    assert "mean drift" in outcome.summary
