"""A server's cases, against a scripted server that is healthy, lacking or faulty."""

import math

import pytest

from gaudi_models.engines.protocol import Profile
from gaudi_models.engines.serving.identity import identity_of, require_logprobs
from gaudi_models.errors import GaudiModelsError
from gaudi_models.suite.cases.workloads import TRAFFIC
from gaudi_models.suite.evidence import CHOICE, DRAWS, ENDING, FAILURE, MIN_P_DRAWS, NUMBERS, PROMPT, TEXT
from gaudi_models.suite.results import Status
from tests.serving import faults
from tests.serving.scripted import BLOCK, CONTEXT, Scripted


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.nightly)


@pytest.mark.parametrize("workload", [*TRAFFIC, *map(slow, ("mixed", "long", "edges", "chat"))])
def test_a_healthy_server_passes(judged, folder, workload):
    (scripted := Scripted(folder)).context = 256 if workload == "chat" else CONTEXT
    outcome = judged(scripted, workload)
    assert outcome.status is Status.PASS, outcome.summary


@pytest.mark.parametrize("workload", ["api", *map(slow, TRAFFIC[1:])])
def test_a_plain_server_gets_what_it_can_serve(judged, folder, workload):
    outcome = judged(faults.Plain(folder), workload)
    assert outcome.status is Status.PASS, outcome.summary
    assert workload != "api" or "the server lacks stop strings" in outcome.evidence.judged.reasons


@pytest.mark.parametrize(
    ("fault", "workload", "symptom", "words"),
    [
        (faults.Truncating, "blocks", NUMBERS, "as if only the last 64 tokens of the prompt were read"),
        slow(faults.AddingBos, "blocks", NUMBERS, "as if a BOS were put before the prompt"),
        (faults.LosingCachedBlocks, "prefixes", NUMBERS, "wave 1, request"),
        (faults.StalePenalties, "neighbours", CHOICE, "its history lags one token behind"),
        (faults.Unseeded, "seeds", DRAWS, "seeded requests gave other tokens"),
        (faults.OtherTemplate, "api", PROMPT, "chat template is not the checkpoint's"),
        slow(faults.SecondBos, "api", PROMPT, "adds a BOS"),
        slow(faults.SpoiltStream, "api", TEXT, "wave 2"),
        slow(faults.ShowingItsSymbols, "api", TEXT, "its tokens say"),
        (faults.FailingOnLongPrompts, "blocks", FAILURE, "send the requests again with: python"),
        (faults.DyingAfterItsLastAnswer, "blocks", FAILURE, "after the last wave"),
        (faults.ignoring("stop"), "api", ENDING, "went on after one of its stop strings"),
        slow(faults.ignoring("stop_token_ids"), "api", ENDING, "went on after the stop token"),
        slow(faults.ignoring("n"), "api", ENDING, "asked for 3 answers, and got 1"),
        slow(faults.ignoring("stream"), "api", TEXT, "asked for a stream"),
        slow(faults.ignoring("top_k"), "neighbours", DRAWS, "rules out"),
        slow(faults.IgnoringMinP, "chat", MIN_P_DRAWS, "min_p 0.3"),
        slow(faults.ignoring("top_p"), "neighbours", DRAWS, "top_p 0.3"),
        slow(faults.ignoring("frequency_penalty"), "neighbours", CHOICE, "frequency_penalty 1.5"),
        slow(faults.ignoring("presence_penalty"), "neighbours", CHOICE, "presence_penalty -1.5"),
        slow(faults.ignoring("repetition_penalty"), "neighbours", CHOICE, "repetition_penalty 1.5"),
    ],
)
def test_a_fault_is_red_and_named(judged, folder, fault, workload, symptom, words):
    outcome = judged(fault(folder), workload)
    assert (outcome.status, outcome.evidence.symptoms[:1]) == (Status.REGRESSION, [symptom]), outcome.summary
    assert words in outcome.summary


@pytest.mark.parametrize("base", [500_000, slow(3000)])
def test_a_wrong_rope_base_is_named(judged, folder, base):
    scripted = Scripted(folder)
    scripted.model.model.rotary_emb.inv_freq **= math.log(base, 10_000)
    assert f"as if the rope base were {base:,}, where the checkpoint has 10,000" in judged(scripted, "blocks").summary


def test_sizes_come_from_the_server(judged, folder):
    outcome = judged(scripted := Scripted(folder), "blocks", token_budget=40)
    lengths = {len(body.get("prompt", ())) for body in scripted.bodies if body["max_tokens"] == 8}
    assert lengths >= {BLOCK - 1, BLOCK, BLOCK + 1, 39, 40, 41, CONTEXT - 8}
    assert "proved a chunked prefill (2 prompts over the budget of 40 tokens)" in outcome.summary


@pytest.mark.parametrize("counts", [False, True])
def test_a_path_is_proved_only_by_the_servers_own_count(judged, folder, counts):
    (scripted := Scripted(folder)).counts_preemptions = counts
    outcome = judged(scripted, "preemption")
    assert ("proved a preemption" in outcome.summary) == counts
    assert any("could not prove a preemption" in each for each in outcome.evidence.judged.reasons) != counts


def test_an_old_vllm_gaudi_is_sent_no_completion(judged, folder):
    (scripted := Scripted(folder)).version = "0.16.0+empty"
    outcome = judged(scripted, "mixed")
    assert (outcome.status, "from 0.17.1 on" in outcome.summary, scripted.bodies) == (Status.ERROR, True, [])


@pytest.mark.parametrize("version", ["0.17.1+empty", "0.16.0", "0.1.dev1+gabc.empty", "0.9.0.1+gaudi122"])
def test_other_versions_are_asked(version):
    require_logprobs(Profile("m", software=f"vLLM {version}"))
    with pytest.raises(GaudiModelsError):
        require_logprobs(Profile("m", software="vLLM 0.11.1.dev0+gabc.empty"))


def test_a_servers_identity_is_its_version_model_and_cache():
    usual = {"model": "m", "software": "vLLM 0.27.1", "block_size": 128, "cache_dtype": "auto"}
    changes = {"model": "n", "software": "vLLM 0.28.0", "block_size": 64, "cache_dtype": "fp8", "caches_prefixes": True}
    others = {identity_of(Profile(**usual | {name: value}), "here") for name, value in changes.items()}
    assert len(others | {identity_of(Profile(**usual), "here")}) == 6
    assert identity_of(Profile(**usual), "here") == identity_of(Profile(**usual, cache_tokens=9), "there")
