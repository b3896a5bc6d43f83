"""Each engine's `score`, against one plain pass of transformers."""

import pytest

from gaudi_models.base.options import RunOptions
from gaudi_models.engines import CannotError, EngineChoice, ScoreRequest, Setup
from gaudi_models.engines.protocol import GeneratedRow, ScoredRow, Server
from gaudi_models.engines.registry import engine_class, identity_of
from gaudi_models.engines.workers.cost import compare_window
from gaudi_models.errors import GaudiModelsError
from gaudi_models.suite.samples.specs import TINY
from tests.engines.answers import as_llama_cpp, as_vllm, client_of
from tests.engines.stand_in import StandIn, transformers_model
from tests.helpers import PROMPTS

ROW = GeneratedRow([7], [{7: -0.5, 8: -1.5}], "length")
ONE_PAIR = ScoreRequest([([1, 5], [6, 7])])


@pytest.fixture(scope="module")
def exact():
    return transformers_model(TINY["llama"].files().folder)


@pytest.fixture(params=["gaudi-models", "transformers", "openai"])
def engine(request, serve, exact):
    choice = EngineChoice(request.param, server=Server(serve(StandIn(exact))[0]))
    setup = Setup(str(TINY["llama"].files().folder), RunOptions(attention="flash"), engine=choice)
    return engine_class(request.param).open(setup)


def test_likelihoods_are_those_of_transformers(engine, exact):
    best = [[int(exact(prompt)[-1].argmax())] for prompt in PROMPTS]
    pairs = [*zip(PROMPTS, best, strict=True), *((prompt, [9, 2, 30]) for prompt in PROMPTS), ([1], PROMPTS[1])]
    rows = engine.score(ScoreRequest(pairs, batch_size=2))
    wanted = [
        exact(before + after)[len(before) - 1 :][range(len(after)), after].sum().item() for before, after in pairs
    ]
    assert [row.loglikelihood for row in rows] == pytest.approx(wanted, abs=1e-3)
    assert [row.is_greedy for row in rows] == [True] * 3 + [False] * 4


def test_it_lists_the_likeliest_tokens(engine, exact):
    [row] = engine.score(ScoreRequest([(PROMPTS[0], [9, 30])], top=5, watched=[[[11], [12]]]))
    for listed, step, watched in zip(row.top_logprobs, exact([*PROMPTS[0], 9])[-2:], (11, 12), strict=True):
        assert set(step.topk(5).indices.tolist()) <= set(listed)
        assert watched in listed or not engine.loads_checkpoints
        assert list(listed.values()) == pytest.approx(step[list(listed)].tolist(), abs=1e-3)


@pytest.mark.parametrize(
    "answer",
    [
        (200, as_vllm(ROW)),
        (200, as_llama_cpp(ROW, {7: b"a"})),
        (200, {"choices": [{"finish_reason": "length", "logprobs": None}]}),
        (400, "prompt_logprobs are not supported"),
    ],
    ids=["ignores_echo", "llama_cpp", "no_logprobs", "refuses"],
)
def test_a_server_without_echo_cannot_score(serve, answer):
    with pytest.raises(CannotError, match="no log-probabilities for a prompt"):
        client_of(serve(lambda body: answer)[0]).score(ONE_PAIR)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda body, answer: answer(body | {"prompt": [1, *body["prompt"]]}), "other tokens than it was sent"),
        (lambda body, answer: (400, "too long") if len(body["prompt"]) > 2 else answer(body), "too long"),
        (lambda body, answer: (401, "no key"), "answered 401"),
    ],
    ids=["adds_a_token", "refuses_one_text", "wrong_key"],
)
def test_other_trouble_is_an_error_and_no_excuse(serve, exact, spoil, cause):
    with pytest.raises(GaudiModelsError, match=cause) as raised:
        client_of(serve(lambda body: spoil(body, StandIn(exact)))[0]).score(ONE_PAIR)
    assert not isinstance(raised.value, CannotError)


def test_kl_is_over_the_tokens_that_both_sides_list():
    plain = ScoredRow(-512.0, False, [{1: -0.5, 2: -2.0, 3: -3.0}] * 2)
    same = compare_window([0], plain, ScoredRow(-1024.0, False, [{1: -0.5, 2: -2.0, 4: -2.5}] * 2))
    assert (same.kl, same.agreement, same.bf16_loss, same.loss) == (0, 1, 1, 2)
    swapped = compare_window([0], plain, ScoredRow(-512.0, False, [{1: -2.0, 2: -0.5}, {1: -0.5}]))
    assert (swapped.kl, swapped.agreement) == (pytest.approx(0.7068 / 2, abs=1e-3), 0.5)


def test_no_two_engines_or_servers_share_an_identity(serve):
    url, _ = serve(None)
    servers = [Server(url), Server(url.replace("/v1", "/other/v1")), Server(url, "b")]
    choices = [EngineChoice(), EngineChoice("transformers"), *(EngineChoice("openai", server=s) for s in servers)]
    identities = [identity_of(choice) for choice in choices]
    assert (identities[0], len(set(identities))) == ("", 5)
