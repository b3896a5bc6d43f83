"""The search, against a judge that fails on a stated condition."""

from dataclasses import replace

import pytest

from gaudi_models.base.options import RunOptions
from gaudi_models.base.request import Request, Sampling
from gaudi_models.suite.cases.scenario import Scenario
from gaudi_models.suite.evidence import ENDING, NUMBERS, Accuracy, Evidence
from gaudi_models.suite.results import Outcome, Status
from gaudi_models.suite.samples.specs import TINY
from gaudi_models.triage.shrink import shrink

OPTIONS = RunOptions(dtype="bfloat16", attention="flash", reuse_cache=True, bucket_size=32, bucket_internal=True)
FIRST, SECOND = Request([[1] * 9, [2] * 40, [3] * 60], 30), Request([[4] * 20, [5] * 33], 30, stop_token_ids=(9,))
START = Scenario(TINY["llama"], OPTIONS, 8).with_workload(requests=(FIRST, SECOND))
PASS = Outcome(Status.PASS, "")


def red(symptom=NUMBERS, load=50.0):
    return Outcome(Status.REGRESSION, "wrong", evidence=Evidence(symptoms=[symptom], accuracy=Accuracy("KL", 1, load)))


def shrunk(fails, start=START):
    def judge(scenario):
        found = fails(scenario, scenario.options, scenario.requests)
        return found if isinstance(found, Outcome) else red() if found else PASS

    return shrink(start, judge(start), judge, lambda line: None)


def test_flags_that_matter_stay_and_the_rest_go():
    result = shrunk(lambda scenario, options, requests: options.dtype == "bfloat16" and options.attention == "flash")
    assert result.sentence.startswith("needs bf16 and flash; TP, reuse_cache, buckets, ")
    assert result.scenario.world_size == 1
    [request] = result.scenario.requests
    assert (len(request.prompts), request.prompt_width, request.max_new_tokens) == (1, 2, 1)


@pytest.mark.parametrize(
    ("fails", "needs"),
    [
        (lambda scenario, options, requests: scenario.world_size > 1, ["2 ranks"]),
        (lambda scenario, options, requests: scenario.world_size == 8, ["8 ranks"]),
        (lambda scenario, options, requests: options.bucket_internal, ["buckets", "bucket_internal", "the KV cache"]),
        (lambda scenario, options, requests: options.bucket_size, ["buckets"]),
        (lambda scenario, options, requests: len(requests) > 1, ["an earlier request"]),
        (lambda scenario, options, requests: requests[-1].stop_token_ids, ["stop tokens"]),
        (lambda scenario, options, requests: len(requests[0].prompts) > 1, ["a batch of 2"]),
        (lambda scenario, options, requests: requests[0].prompt_width > len(requests[0].prompts[0]), ["padding"]),
        (lambda scenario, options, requests: max(map(len, requests[0].prompts)) > 40, ["a prompt of 41 tokens"]),
        (lambda scenario, options, requests: requests[0].max_new_tokens >= 7, ["7 new tokens"]),
    ],
)
def test_what_is_needed_is_found_at_its_smallest(fails, needs):
    assert shrunk(fails).needs == needs


def test_sampling_can_be_needed():
    start = START.with_workload(requests=(replace(FIRST, sampling=Sampling()),))
    assert shrunk(lambda scenario, options, requests: requests[0].sampling, start).needs == ["sampling"]


def test_another_failure_is_not_followed():
    assert shrunk(lambda scenario, options, requests: options.reuse_cache or red(ENDING)).needs[0] == "reuse_cache"


def test_a_request_that_barely_fails_is_not_taken():
    result = shrunk(lambda scenario, options, requests: red(load=50 if requests[0].max_new_tokens >= 5 else 1.1))
    assert result.needs == ["5 new tokens"]


def test_what_could_not_be_tried_is_not_called_needed():
    too_large = Outcome(Status.NOT_RUN, "too little memory")
    result = shrunk(lambda scenario, options, requests: options.dtype == "bfloat16" or too_large)
    assert result.needs == []
    assert result.sentence.endswith("; bf16 could not be left out")
