"""The client's side of --engine openai, against a scripted server. tests/peers has a real one."""

import json
import sys
import threading
from pathlib import Path

import pytest

from gaudi_models.base.request import Sampling
from gaudi_models.cli.main import main
from gaudi_models.engines import Request
from gaudi_models.engines.protocol import GeneratedRow, ServerFailure, ServerNaN
from gaudi_models.engines.serving.completions import read_completion
from gaudi_models.errors import GaudiModelsError, without_secrets
from gaudi_models.suite.evidence import DRAWS, NUMBERS
from gaudi_models.suite.results import Status
from gaudi_models.suite.samples.specs import TINY
from tests.engines.answers import SILENCE, as_llama_cpp, as_vllm, client_of, judge_server
from tests.helpers import PROMPTS, load_engine, run_program

REQUEST = Request([[1, 5]], 1)
ROW = GeneratedRow([7], [{7: -0.5, 8: -1.5}], "length")


def test_a_busy_server_is_asked_again_with_the_key(serve, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "secret\n")
    answers = iter([(503, "loading"), (429, "busy"), (200, as_vllm(ROW))])
    url, seen = serve(lambda body: next(answers))
    assert client_of(url, "").generate(REQUEST) == [ROW]
    assert [(key, body["model"], body["prompt"]) for key, body in seen] == [("Bearer secret", "the-model", [1, 5])] * 3


@pytest.mark.parametrize(
    ("answer", "tries", "cause"),
    [
        ((500, "broken"), 1, "answered 500"),
        (SILENCE, 1, "no sign of work for 0.5 s"),
        ((401, "no such key: secret"), 1, r"no such key: \*\*\*.*check OPENAI_API_KEY"),
        ((302, ""), 1, "answered 302"),
        ((200, {"choices": [{"finish_reason": "length", "logprobs": None}]}), 1, "reports no log-probabilities"),
        ((200, {"choices": [{"finish_reason": "stop", "logprobs": {"top_logprobs": [{"a": -1}]}}]}), 1, "by token id"),
    ],
    ids=["failing", "silent", "wrong_key", "redirect", "no_logprobs", "text_tokens"],
)
def test_trouble_is_one_error_after_bounded_tries(serve, monkeypatch, answer, tries, cause):
    monkeypatch.setenv("OPENAI_API_KEY", "secret")
    url, seen = serve(lambda body: answer)
    with pytest.raises(GaudiModelsError, match=cause) as raised:
        client_of(url, timeout=0.5 if answer is SILENCE else 60).generate(REQUEST)
    assert len(seen) == tries
    assert "secret" not in str(raised.value)
    assert not isinstance(raised.value, ServerFailure)


@pytest.mark.parametrize(
    ("answer", "tries", "cause"),
    [((500, "broken"), 1, "answered 500"), ((502, ""), 4, "stopped answering"), (SILENCE, 1, "the server hangs")],
    ids=["failing", "dead", "silent"],
)
def test_a_server_that_has_been_healthy_fails_and_the_request_is_saved(serve, monkeypatch, answer, tries, cause):
    monkeypatch.setenv("OPENAI_API_KEY", "a-long-secret")
    url, seen = serve(lambda body: (200, as_vllm(ROW)) if body["prompt"] == [1, 5] else answer)
    client = client_of(url, timeout=0.5 if answer is SILENCE else 60)
    assert client.generate(REQUEST) == [ROW]
    with pytest.raises(ServerFailure, match=cause) as raised:
        client.generate(Request([[1, 6, 6]], 1))
    assert len(seen) == 1 + tries
    script = Path(str(raised.value).rpartition("python ")[2])
    assert ('"prompt": [1, 6, 6]' in script.read_text(), "a-long-secret" in script.read_text()) == (True, False)
    again = run_program(sys.executable, "-I", "-S", script)
    assert (again.returncode, "FAILED" in again.stdout) == (1, True), again.stderr


@pytest.mark.parametrize("status", [400, 500])
def test_nan_is_a_regression_from_the_first_answer(serve, status):
    url, _ = serve(lambda body: (status, {"error": {"message": "Out of range float values are not JSON compliant"}}))
    with pytest.raises(ServerNaN):
        client_of(url).generate(REQUEST)


def test_null_for_a_figure_is_nan(serve):
    url, _ = serve(lambda body: (200, as_vllm(GeneratedRow([7], [{7: None, 8: None}], "length"))))
    assert judge_server(url, REQUEST).evidence.symptoms[:1] == [NUMBERS]


@pytest.mark.parametrize("missing", [40, None], ids=["short_of_its_length", "of_no_stated_length"])
def test_an_answer_that_breaks_off_is_asked_for_again(serve, missing):
    answers = iter([(200, json.dumps(as_vllm(ROW)).encode()[:-40], missing), (200, as_vllm(ROW))])
    url, seen = serve(lambda body: next(answers))
    assert (client_of(url, "").generate(REQUEST), len(seen)) == ([ROW], 2)


@pytest.mark.parametrize("slash", ["/", r"\/", r"\\\/", r"\u002F", "%2F", "%252f", "&#x2F;", "&#47;", "&sol;"])
def test_an_echoed_key_is_hidden_however_it_is_escaped(serve, monkeypatch, slash):
    monkeypatch.setenv("OPENAI_API_KEY", "front/back-end")
    url, _ = serve(lambda body: (401, f"no such key: front{slash}back-end".encode()))
    with pytest.raises(GaudiModelsError, match=r"no such key: \*\*\*'"):
        client_of(url).generate(REQUEST)
    assert without_secrets(f"front{slash}back-end!") == "[secret]!"


SPELLINGS = {0: b"a", 1: "é".encode(), 2: b"\xe4\xb8", 3: b"\xe4", 4: b"\xb8", 5: b"\xad"}


@pytest.mark.parametrize(
    ("tokens", "read"),
    [([0, 1, 0], 3), ([0, 1, 2, 5, 0], 5), ([0, 1, 0, 3], 3), ([0, 1, 3, 4, 5, 0], 2)],
    ids=["whole_characters", "one_spelling_fits", "ends_inside_a_character", "two_spellings_fit"],
)
def test_tokens_that_llama_cpp_omits_are_found_where_they_are_certain(tokens, read):
    answer = as_llama_cpp(GeneratedRow(tokens, [{token: -0.1} for token in tokens], "length"), SPELLINGS)
    row = read_completion(answer, "", lambda: SPELLINGS)
    assert (row.token_ids, row.unread) == (tokens[:read], len(tokens) - read)
    assert row.finish_reason == ("unknown" if row.unread else "length")


@pytest.fixture(scope="module")
def honest():
    engine, lock = load_engine(TINY["llama"].checkpoint().folder), threading.Lock()

    def generate(body, **changes):
        body = body | changes
        top_k = body["top_k"] if body["top_k"] > 0 else None
        sampling = Sampling(body["temperature"], top_k, body["top_p"], body["seed"]) if body["temperature"] else None
        with lock:
            return engine.generate(Request([body["prompt"]], body["max_tokens"], 0, 0, (2,), sampling))[0]

    return generate


def test_llama_cpps_rows_are_judged_past_their_first_omitted_token(serve, honest):
    rows = []
    url, _ = serve(lambda body: rows.append(row := honest(body)) or (200, as_llama_cpp(row)))
    outcome = judge_server(url, Request(PROMPTS, 32))
    assert outcome.status is Status.PASS, outcome.summary
    assert outcome.evidence.judged.steps == sum(len(row.token_ids) for row in rows)


def test_too_few_judged_steps_are_no_pass(serve, honest):
    def without_bytes(body):
        answer = as_llama_cpp(honest(body))
        for entry in answer["choices"][0]["logprobs"]["content"]:
            del entry["bytes"]
        return 200, answer

    outcome = judge_server(serve(without_bytes)[0], Request(PROMPTS, 32))
    judged = outcome.evidence.judged
    assert outcome.status is Status.ERROR
    assert f"{judged.steps} of {judged.steps + judged.steps_left} steps were judged" in outcome.summary


@pytest.mark.parametrize("ignored", [{}, {"temperature": 1.0}, {"top_k": -1}, {"top_p": 1.0}], ids=str)
def test_a_servers_draws_are_judged_under_every_filter(serve, honest, ignored):
    url, _ = serve(lambda body: (200, as_vllm(honest(body, **ignored))))
    outcome = judge_server(url, Request(PROMPTS * 4, 24, sampling=Sampling(0.4, 3, 0.7)))
    assert outcome.evidence.symptoms == ([DRAWS] if ignored else []), outcome.summary
    assert outcome.status is (Status.REGRESSION if ignored else Status.PASS)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--engine openai", "needs a --base-url"),
        ("--engine openai --base-url 127.0.0.1:8000", "needs a --base-url"),
        ("--engine openai --base-url http://me:secret@127.0.0.1/v1", "the key goes in OPENAI_API_KEY"),
        ("--engine openai --base-url http://127.0.0.1/v1 --server-timeout 0", "must be a positive"),
        ("--engine openai --base-url http://127.0.0.1/v1 --device hpu-emulated", "has no say"),
        ("--base-url http://127.0.0.1/v1", "needs --engine openai"),
        ("--engine vllm --base-url http://127.0.0.1/v1", "needs --engine openai"),
        ("--engine transformers --server-load 4096", "needs --engine openai or vllm"),
        ("--engine vllm --server-flags=--host=0.0.0.0", "--host is set by the suite"),
    ],
)
def test_flags_that_cannot_work(capsys, flags, cause):
    assert main(["check", "--model", str(TINY["llama"].checkpoint().folder), *flags.split()]) == 2
    error = capsys.readouterr().err
    assert cause in error
    assert "secret" not in error
