"""The rule: however a healthy recording or answer is damaged in a field that a user relies on, it does not pass.

Each seed picks the row, the step, the wrong values and a third of the changes.
"""

import copy
import functools
import json
import math
import random

import pytest

from gaudi_models.base.options import RunOptions
from gaudi_models.base.records import to_plain
from gaudi_models.base.request import Request, Sampling
from gaudi_models.engines.recording import recorded_rows
from gaudi_models.errors import GaudiModelsError
from gaudi_models.suite.results import exit_status
from gaudi_models.suite.samples.specs import TINY
from tests.engines.answers import in_full, judge_server
from tests.helpers import PROMPTS, load_engine

STEPS, VOCABULARY = 24, 259
SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.nightly) for seed in range(1, 4))]
KINDS = [("float32", None), ("bfloat16", None), ("bfloat16", Sampling(0.7, top_p=0.9))]
GONE = object()


@functools.cache
def healthy(dtype, sampling):
    request = Request(PROMPTS, STEPS, stop_token_ids=(2,), sampling=sampling)
    return request, load_engine(TINY["llama"].checkpoint().folder, dtype=dtype, attention="flash").generate(request)


def unlisted(step, draws):
    return draws.choice([token for token in range(3, VOCABULARY) if token not in step])


def damages(tokens, tops, draws, name=lambda token: token, key=str):
    """Returns new values for a row's tokens and for its lists, in a layout that spells a token by `name` and `key`."""
    at, cut = draws.randrange(len(tokens)), draws.randrange(1, len(tokens))
    stranger, best = unlisted(tops[at], draws), next(iter(tops[at]))

    def with_token(token):
        return [*map(name, tokens[:at]), token, *map(name, tokens[at + 1 :])]

    def with_top(step):
        return [{key(token): value for token, value in each.items()} for each in [*tops[:at], step, *tops[at + 1 :]]]

    usual = with_top(tops[at])
    return (
        [
            *map(with_token, [name(stranger), name(VOCABULARY), name(-1), None]),
            [name(unlisted(step, draws)) for step in tops],
            *([*map(name, each)] for each in (tokens[:cut], tokens[::-1], [*tokens, tokens[-1]], [])),
        ],
        [
            *(with_top(tops[at] | {best: value}) for value in (math.nan, math.inf, -30.0, 1.5, None, "-1")),
            with_top({token: value for token, value in tops[at].items() if token != best}),
            with_top(tops[at] | {stranger: -0.1}),
            with_top({}),
            usual[:cut],
            usual[1:] + usual[:1],
            [{token: value - 0.5 for token, value in step.items()} for step in usual],
        ],
    )


def damaged(whole, path, value):
    whole = inner = copy.deepcopy(whole)
    for part in path[:-1]:
        inner = inner[part]
    if value is GONE:
        del inner[path[-1]]
    else:
        inner[path[-1]] = value
    return whole


def some(changes, draws):
    return [
        (path, each) for path, values in changes.items() for each in draws.sample(values, math.ceil(len(values) / 3))
    ]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("dtype", "sampling"), KINDS)
def test_a_damaged_recording_never_passes(command, tmp_path, dtype, sampling, seed):
    draws, (request, generated) = random.Random(f"{dtype}{bool(sampling)}{seed}"), healthy(dtype, sampling)
    rows = [to_plain(row) for row in recorded_rows(request, generated, RunOptions(dtype=dtype), "")]

    def status(rows, kept=None):
        (path := tmp_path / "run.jsonl").write_text("\n".join(map(json.dumps, rows))[:kept])
        return command("check", "--model", TINY["llama"].checkpoint().folder, "--recorded", path)[0]

    index = draws.choice([index for index, row in enumerate(generated) if row.finish_reason == "length"])
    row = generated[index]
    tokens, tops = damages(row.token_ids, row.top_logprobs, draws)
    start = {name: rows[index][name][:3] for name in ("token_ids", "top_logprobs")}
    changes = {
        (index, "token_ids"): [*tokens, GONE],
        (index, "top_logprobs"): [*tops, GONE],
        (index, "prompt_token_ids"): [PROMPTS[index - 1], PROMPTS[index][:-1], [], GONE],
        (index, "finish_reason"): ["stop", "abort", None, GONE],
        (index, "max_new_tokens"): [STEPS - 1, STEPS + 1, GONE],
        (index, "stop_token_ids"): [row.token_ids[:1]],
        (index,): [rows[index] | start | {"finish_reason": reason} for reason in ("unknown", "length", "stop")],
    }
    assert status(rows) == 0
    assert status(rows, -draws.randrange(1, 1000)) == 2
    assert [change for change in some(changes, draws) if status(damaged(rows, *change)) == 0] == []


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_damaged_answer_never_passes(serve, dtype, seed):
    draws, (request, generated) = random.Random(f"{dtype}{seed}"), healthy(dtype, None)
    answers, served = list(map(in_full, generated, PROMPTS)), []
    url, _ = serve(lambda body: (200, served[-1][PROMPTS.index(body["prompt"])]))

    def status(answers):
        served.append(answers)
        try:
            return exit_status([judge_server(url, request, dtype).status])
        except GaudiModelsError:
            return 2

    index = draws.choice([index for index, row in enumerate(generated) if row.finish_reason == "length"])
    row, choice, [whole] = generated[index], (index, "choices", 0), answers[index]["choices"]
    tokens, tops = damages(row.token_ids, row.top_logprobs, draws, *["token_id:{}".format] * 2)
    changes = {
        (*choice, "logprobs", "tokens"): [*tokens, GONE],
        (*choice, "logprobs", "top_logprobs"): [*tops, GONE],
        (*choice, "logprobs", "token_logprobs", draws.randrange(STEPS)): [-30.0, math.nan, None, GONE],
        (*choice, "logprobs"): [None, {}, GONE],
        (*choice, "text"): ["", None, "garbage", whole["text"] * 2, whole["text"][: len(whole["text"]) // 3]],
        (*choice, "finish_reason"): ["stop", "unknown", "abort", None, GONE],
        (index, "choices"): [[], [whole, whole], answers[index - 1]["choices"], GONE],
        (index, "usage", "prompt_tokens"): [len(PROMPTS[index]) - 1],
        (index, "usage", "completion_tokens"): [STEPS - 1, STEPS + 1],
    }
    assert status(answers) == 0
    assert [change for change in some(changes, draws) if status(damaged(answers, *change)) == 0] == []
