"""Recordings whose figures are honest, and whose tokens are not."""

import json

import pytest
import torch

from gaudi_models.suite.reference.model import load_reference
from gaudi_models.suite.reference.passes import score
from gaudi_models.suite.samples.specs import TINY
from tests.helpers import PROMPTS

STEPS = 16


@pytest.fixture
def check(command, tmp_path):
    """`choose` picks from a step's log-probabilities, of which the engine sees only the first `among`."""

    def run(choose, dtype="bfloat16", among=None, listed=20, **fields):
        checkpoint, rows = TINY["llama"].checkpoint(), []
        model = load_reference(checkpoint, getattr(torch, dtype))
        torch.manual_seed(0)
        for prompt in PROMPTS:
            tokens, tops = [], []
            for _ in range(STEPS):
                logprobs = score(model, prompt + tokens, [0])[0, 0, :among]
                tokens.append(int(choose(logprobs)))
                tops.append({token: float(logprobs[token]) for token in logprobs.topk(listed).indices.tolist()})
            ending = {"finish_reason": "length", "max_new_tokens": STEPS, "stop_token_ids": [], "dtype": dtype}
            rows.append({"prompt_token_ids": prompt, "token_ids": tokens, "top_logprobs": tops} | ending | fields)
        (path := tmp_path / "run.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return command("check", "--model", checkpoint.folder, "--recorded", path)

    return run


def likeliest(logprobs):
    return logprobs.topk(1).indices


def any_token(logprobs):
    return torch.randint(3, len(logprobs), ())


def drawn(logprobs):
    return torch.multinomial(logprobs.exp(), 1)


@pytest.mark.parametrize("listed", [1, 20])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_a_search_of_half_the_vocabulary_fails(check, dtype, listed):
    assert check(likeliest, dtype, listed=listed)[0] == 0
    status, output = check(likeliest, dtype, among=130, listed=listed)
    assert (status, "the reference" in output) == (1, True)


@pytest.mark.parametrize("fields", [{"sampling": {}}, {"searched": True}], ids=str)
def test_half_the_vocabulary_fails_where_tokens_need_not_be_the_likeliest(check, fields):
    assert check(drawn, **fields)[0] == 0
    status, output = check(drawn, among=130, **fields)
    assert (status, "lacks some of the reference's" in output) == (1, True)


@pytest.mark.parametrize(
    "fields",
    [
        {"sampling": {"temperature": 0.7, "top_p": 0.9}},
        {"sampling": {"temperature": 1.5}},
        {"sampling": {"top_k": 50}},
        {"sampling": {"min_p": 0.1}},
        {"searched": True},
    ],
    ids=str,
)
def test_garbage_fails_whatever_is_said_to_have_chosen_it(check, fields):
    status, output = check(any_token, **fields)
    assert (status, "wild tokens" in output) == (1, True)


def test_a_filter_that_is_not_known_here_raises_no_alarm(check):
    assert check(likeliest, sampling={"min_p": 0.99})[0] == 0
