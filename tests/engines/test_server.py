"""The client's side of --engine openai, against a scripted server. tests/peers has a real one."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from gaudi_models.cli.main import main
from gaudi_models.engines import Request, server
from gaudi_models.engines.completions import read_completion
from gaudi_models.engines.protocol import GeneratedRow, Server
from gaudi_models.errors import GaudiModelsError
from gaudi_models.suite.subjects import TINY
from tests.helpers import load_engine

REQUEST = Request([[1, 5]], 1)
ROW = GeneratedRow([7], [{7: -0.5, 8: -1.5}], "length")
SILENCE = object()


def as_vllm(row):
    steps = [{f"token_id:{token}": value for token, value in step.items()} for step in row.top_logprobs]
    logprobs = {"tokens": [f"token_id:{token}" for token in row.token_ids], "top_logprobs": steps}
    return {"choices": [{"finish_reason": row.finish_reason, "logprobs": logprobs}]}


@pytest.fixture
def serve(monkeypatch):
    """Takes a function from a request's body to a status and an answer; returns the URL and the requests seen."""
    monkeypatch.setattr(server, "_PAUSE_SECONDS", 0)
    seen, scripts, over = [], [], threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.reply(200, {"data": [{"id": "the-model"}]})

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            seen.append((self.headers["Authorization"], body))
            if (answer := scripts[0](body)) is SILENCE:
                over.wait()
            else:
                self.reply(*answer)

        def reply(self, status, content):
            self.send_response(status)
            self.send_header("Content-Length", str(len(data := json.dumps(content).encode())))
            self.end_headers()
            self.wfile.write(data)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listener:
        threading.Thread(target=listener.serve_forever, args=(0.01,)).start()
        yield lambda script: scripts.append(script) or (f"http://127.0.0.1:{listener.server_port}/v1", seen)
        over.set()
        listener.shutdown()


def test_a_busy_server_is_asked_again_with_the_key(serve, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "secret\n")
    answers = iter([(503, "loading"), (429, "busy"), (200, as_vllm(ROW))])
    url, seen = serve(lambda body: next(answers))
    assert server.ServerEngine(Server(url)).generate(REQUEST) == [ROW]
    assert [(key, body["model"], body["prompt"]) for key, body in seen] == [("Bearer secret", "the-model", [1, 5])] * 3


@pytest.mark.parametrize(
    ("answer", "tries", "cause"),
    [
        ((500, "broken"), 4, "answered 500"),
        (SILENCE, 4, "in 4 tries of up to 0.5 s"),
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
        server.ServerEngine(Server(url, "m", timeout=0.5 if answer is SILENCE else 60)).generate(REQUEST)
    assert len(seen) == tries
    assert "secret" not in str(raised.value)


def test_a_row_of_llama_cpps_is_cut_where_it_left_a_token_out():
    entries = [
        {"id": token, "token": text, "top_logprobs": [{"id": token, "logprob": -0.1}]}
        for token, text in enumerate(["a", "b", "é", "c"])
    ]
    answer = {"choices": [{"finish_reason": "length", "logprobs": {"content": entries}}]}
    whole, cut = (read_completion(answer | {"usage": {"completion_tokens": count}}, "") for count in (4, 5))
    assert (whole.token_ids, whole.finish_reason) == ([0, 1, 2, 3], "length")
    assert (cut.token_ids, cut.finish_reason) == ([0, 1], "unknown")


def test_check_judges_the_one_cell_that_a_server_has(serve, capsys, make_tiny):
    folder = make_tiny("llama")
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')  # no chat case
    engine, lock = load_engine(folder), threading.Lock()

    def complete(body):
        with lock:
            return 200, as_vllm(engine.generate(Request([body["prompt"]], body["max_tokens"], stop_token_ids=(2,)))[0])

    url, _ = serve(complete)
    status = main(
        ["check", "--model", str(folder), "--engine", "openai", "--base-url", url, "--server-dtype", "float32"]
    )
    output = capsys.readouterr().out
    assert status == 0, output
    [passed] = [line for line in output.splitlines() if "% of the limit" in line]
    assert "flash-no_reuse-bucket_none-tp1-fp32" in passed
    assert "a client cannot set" in output


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--engine openai", "needs a --base-url"),
        ("--engine openai --base-url 127.0.0.1:8000", "needs a --base-url"),
        ("--engine openai --base-url http://me:secret@127.0.0.1/v1", "the key goes in OPENAI_API_KEY"),
        ("--engine openai --base-url http://127.0.0.1/v1 --server-timeout 0", "must be a positive"),
        ("--engine openai --base-url http://127.0.0.1/v1 --device hpu-emulated", "has no say"),
        ("--base-url http://127.0.0.1/v1", "needs --engine openai"),
    ],
)
def test_flags_that_cannot_work(capsys, flags, cause):
    assert main(["check", "--model", str(TINY["llama"].checkpoint().folder), *flags.split()]) == 2
    error = capsys.readouterr().err
    assert cause in error
    assert "secret" not in error


@pytest.mark.nightly
def test_triage_shrinks_a_servers_failure(serve, capsys):
    engine = load_engine(TINY["llama"].checkpoint().folder)

    def forgets_all_but_twenty_tokens(body):
        return 200, as_vllm(
            engine.generate(Request([body["prompt"][-20:]], body["max_tokens"], stop_token_ids=(2,)))[0]
        )

    flags = ["--engine", "openai", "--base-url", serve(forgets_all_but_twenty_tokens)[0], "--server-dtype", "float32"]
    assert main(["triage", *flags, "--", "--model", "llama-tiny", "--max_new_tokens", "4"]) == 1
    output = capsys.readouterr().out
    assert "needs a prompt of 21 tokens" in output
    assert "a server's layers cannot be seen" in output
