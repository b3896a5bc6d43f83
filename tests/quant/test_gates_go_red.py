"""Faults of FP8, GPTQ and tiling turn their gates red."""

import re
import shlex
from dataclasses import replace

import pytest

from gaudi_models.engines.measures import Answer, Cost, Window
from gaudi_models.suite.cases.case import Case, parse_case
from gaudi_models.suite.cases.selection import CostLimits
from gaudi_models.suite.evidence import NUMBERS
from gaudi_models.suite.gates.cost import judge_cost
from gaudi_models.suite.results import NotRun, Status
from gaudi_models.suite.samples.specs import NAMED, TINY, TINY_GPTQ
from tests.quant import faults

nightly = pytest.mark.nightly
FP8 = Case(TINY["llama"], "flash", False, "external", fp8="maxabs_hw")
DOWN = "model.layers.1.mlp.down_proj"
WRONG = r"(KL|error) \S+ is over"
LOST = r"over 128,000 tokens keeps 0% of the attention"
FIXED_SCALE, GAUDI2 = "probabilities_rounded_with_a_fixed_scale", "lazy_mode-emulated_gaudi2"


@pytest.mark.parametrize(
    ("plant", "case", "reason"),
    [
        (faults.at("twice_on_both_sides", DOWN), FP8.id, f"the FP8 scale of {DOWN} is"),
        (faults.at("twice_when_rounding", DOWN), FP8.id, WRONG),
        (faults.at("weight_twice", DOWN), FP8.id, f"the FP8 scale of {DOWN}.weight is"),
        ("cache_bypasses_fp8", FP8.id, "self_attn.keys bypasses FP8"),
        pytest.param(FIXED_SCALE, "mistral-tiny-eager-reuse-bucket_internal-tp1-bf16-fp8", LOST, marks=nightly),
        (FIXED_SCALE, f"mistral-tiny-eager-reuse-bucket_internal-tp1-bf16-fp8-{GAUDI2}", LOST),
        pytest.param("fp8_kernel_takes_any_length", f"{FP8.id}-flash_fp8-{GAUDI2}", LOST, marks=nightly),
        ("zero_of_zero_does_not_wrap", "llama-tiny_gptq-flash-reuse-bucket_internal-tp1-fp32", WRONG),
        pytest.param(
            "gaudi2_taken_to_reach_448", f"{FP8.id}_pow2-lazy_mode-emulated_gaudi2", "the FP8 scale of", marks=nightly
        ),
        pytest.param(
            "tiles_see_only_their_own_keys", "llama-tiny-flash-reuse-bucket_none-tp1-bf16-tiled", WRONG, marks=nightly
        ),
    ],
)
def test_outputs(suite, plant, case, reason):
    case, plant = parse_case(case, NAMED.values()), plant if ":" in plant else f"{faults.__name__}:{plant}"
    assert suite.check_outputs(case).status is Status.PASS
    outcome = suite.with_fault(plant).check_outputs(case)
    assert outcome.status is Status.REGRESSION
    assert re.search(reason, outcome.summary)


@nightly
def test_the_reference_keeps_the_attention_that_an_engine_loses_on_a_long_prompt(suite):
    case = parse_case("llama-tiny-eager-reuse-bucket_none-tp1-bf16-fp8_unit-tiled", NAMED.values())
    assert suite.check_outputs(case).status is Status.PASS
    assert NUMBERS in suite.with_fault(f"{faults.__name__}:{FIXED_SCALE}").check_outputs(case).evidence.symptoms


@nightly
@pytest.mark.parametrize("family", TINY)
def test_a_scale_that_is_off_by_two_goes_red_in_every_place(suite, family):
    case = Case(TINY[family], "eager", fp8="maxabs_hw")
    plants = [
        faults.at("weight_twice", name.removesuffix(".weight"))
        if name.endswith(".weight")
        else faults.at("twice_on_both_sides", name)
        for name in suite.references.requests(suite.scenario(case))[1]
    ]
    assert len(plants) == 24 if family == "phi3" else len(plants) > 30  # Phi fuses five projections into two.
    assert [
        plant for plant in plants if suite.with_fault(plant).check_outputs(case).status is not Status.REGRESSION
    ] == []


@nightly
def test_triage_blames_fp8_names_the_operation_and_prints_a_command_that_replays(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # the command's config and measurements are written to reports/
    status, output = command("triage", "--device", "cpu", "--plant", faults.at("twice_when_rounding", DOWN), FP8.id)
    assert status == 1
    assert re.search(r"^Cause: +needs FP8", output, re.MULTILINE)
    assert re.search(r"^Where: +layer 1, MLP output", output, re.MULTILINE)
    words = shlex.split(re.search(r"^Replay: gaudi-models (.*)", output, re.MULTILINE)[1])
    assert command(*words)[0] == 1
    assert command(*words[:2], *words[4:])[0] == 0


def a_cost(kl=0.02, agreement=0.9, loss=3.02, right=40):
    def answers(count):
        return {"piqa": [Answer(str(number), {"acc": number < count}, []) for number in range(50)]}

    windows = [Window(str(n), kl * (1 + n % 3 / 10), agreement, loss + n, 3.0 + n) for n in range(8)]
    return Cost(windows, answers(right), answers(41))


@pytest.mark.parametrize(
    ("found", "limits", "reason"),
    [
        (a_cost(kl=0.021, agreement=0.897, loss=3.023, right=37), CostLimits(0.03, 3), None),
        (a_cost(kl=0.001, agreement=1, loss=3, right=50), CostLimits(), None),
        (a_cost(kl=0.025), CostLimits(), "KL: +"),
        (a_cost(agreement=0.88), CostLimits(), "other top tokens"),
        (a_cost(loss=3.03), CostLimits(), "log of perplexity"),
        (a_cost(right=32), CostLimits(), "8 lost"),
        (a_cost(), CostLimits(kl=0.01), "limit 0.01"),
        (a_cost(), CostLimits(perplexity_increase=1), "increase in %: 2.02"),
    ],
)
def test_a_cost_is_held_to_the_stored_one_and_to_the_users_limits(found, limits, reason):
    outcome = judge_cost(found, a_cost(), limits, "cpu")
    assert outcome.status is (Status.REGRESSION if reason else Status.PASS)
    assert (reason or "against bf16") in outcome.summary


@nightly
def test_signoff_stores_a_cost_and_fails_once_bad_measurements_raise_it(command, quant_config, eval_data, tmp_path):
    folder = TINY["llama"].checkpoint().folder
    measure = ["--quant_config", quant_config("MEASURE"), "--warmup", 0, "--n_iterations", 1, "--use_kv_cache"]
    assert command("generate", "--model", folder, "--device", "cpu", *measure)[0] == 0
    words = ["signoff", "--model", folder, "--device", "cpu", "--quant_config", quant_config(), *eval_data]
    words += ["--windows", 4, "--rows", 4, "--baselines", tmp_path / "kept"]
    status, output = command(*words, "--update_baselines")
    assert status == 0, output
    assert all(f"| {row}" in output for row in ("Perplexity", "KL from bf16", "Same top token", "piqa acc"))
    assert command(*words, "--world_size", 2)[0] == 0

    path = next((tmp_path / "hqt").glob("*.json"))
    path.write_text(re.sub(r'("lm_head":) ?[\d.]+', r"\g<1>0.2", path.read_text()))  # so that it saturates
    status, output = command(*words)
    assert status == 1
    assert "The implementation is right" in output
    assert "REGRESSION: KL: +" in output


def test_signoff_says_what_it_needs(command):
    assert "needs --unquantized" in command("signoff", "--model", TINY_GPTQ["llama"].name, "--device", "cpu")[1]
    assert "needs either" in command("signoff", "--model", TINY["llama"].name, "--device", "cpu")[1]


def test_a_full_tier_variant_that_is_not_stored_is_not_computed_unasked(suite):
    spec = replace(TINY["llama"], tier="full", source=str(TINY["llama"].checkpoint().folder), label="stand_in")
    with pytest.raises(NotRun, match="--update-baselines"):
        suite.references.requests(suite.scenario(Case(spec, fp8="maxabs_hw")))
