"""The gates of searches, adapters and training, each against a planted fault."""

import re
import shlex

import pytest

from gaudi_models.suite.cases.case import AXES, Case
from gaudi_models.suite.results import Status
from gaudi_models.suite.samples.specs import TINY

PLANTS = "tests.suite.feature_faults"


def fp32(family="llama", **axes):
    return Case(TINY[family], dtype="float32", **axes)


def trained(family="llama", training="plain", dtype="float32", **axes):
    return Case(TINY[family], "flash", False, "none", dtype=dtype, training=training, **axes)


@pytest.mark.parametrize(
    ("fault", "case", "reason"),
    [
        ("length_penalty_of_three", fp32(workload="beams"), "request 2: prompt . is answered with"),
        ("likeness_not_normalised", fp32(workload="contrastive"), "is answered with"),
        ("bad_words_ignored", Case(TINY["llama"], workload="penalties"), "holds the bad word"),
        ("least_length_not_read", fp32(workload="penalties"), "min_new_tokens is 9"),
        ("repeated_ngrams_allowed", fp32(workload="processors"), "request 3: prompt . is answered with"),
        ("typical_p_ignored", fp32(workload="chat"), "typical_p 0.5"),
        ("padding_measured", fp32("gemma2", workload="measure", trim_logits=False), "is measured as"),
        ("one_scale_for_all_channels", Case(TINY["llama"], fp8=list(AXES["fp8"])[-1]), "weight has one scale"),
        ("lora_scale_dropped", Case(TINY["gemma2"], adapter="lora"), "first bad step 1: KL"),
        ("virtual_tokens_left_out", Case(TINY["llama"], adapter="prefix"), "first bad step 1: KL"),
        ("norm_has_no_gradient_through_its_mean", trained(dtype="bfloat16"), "gradient of model.layers.1"),
        ("router_loss_without_gradient", trained("mixtral"), "the gradient of model.layers.1.mlp.gate"),
        ("gradients_never_cleared", trained(workload="finetune"), "the loss at step 3"),
        ("parts_not_summed", Case(TINY["llama"], world_size=2, batch_split=True), "first bad step 1: KL"),
        ("mean_of_the_ranks_mean_losses", trained(training="ulysses", world_size=2), "the loss at step 1"),
        ("gradient_of_one_ranks_share", trained(training="ulysses", world_size=2), "lm_head.weight.* error 0.5 "),
    ],
    ids=lambda value: getattr(value, "id", None),
)
def test_a_fault_is_caught(suite, fault, case, reason):
    outcome = suite.with_fault(f"{PLANTS}:{fault}").check(case)
    assert outcome.status is Status.REGRESSION, outcome.summary
    assert re.search(reason, outcome.summary)


@pytest.mark.nightly
@pytest.mark.parametrize(
    ("plant", "case", "cause"),
    [
        (f"{PLANTS}:lora_scale_dropped", fp32(adapter="lora"), "needs the adapter;.*Where: +layer 0, q_proj"),
        (
            "tests.detection.plants:beams_keep_their_cache_rows",
            fp32(workload="beams"),
            "needs the KV cache, the search",
        ),
    ],
    ids=["lora", "beams"],
)
def test_triage_names_the_feature_and_its_replay_fails_too(command, plant, case, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, printed = command("triage", "--device", "cpu", "--plant", plant, case.id)
    assert (status, bool(re.search(cause, printed, re.DOTALL))) == (1, True), printed
    assert command(*shlex.split(re.search("Replay: gaudi-models (.*)", printed)[1]))[0] == 1
