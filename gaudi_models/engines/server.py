"""A completions server of OpenAI's kind that reports log-probabilities by token id, as vLLM and llama.cpp do."""

import contextlib
import functools
import os
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import requests

from gaudi_models.base.options import RunOptions
from gaudi_models.base.request import Request, Sampling
from gaudi_models.engines.completions import read_completion, read_echo
from gaudi_models.engines.omitted import TokenBytes, token_bytes_of
from gaudi_models.engines.protocol import (
    TOP_TOKENS,
    CannotError,
    Engine,
    EngineChoice,
    GeneratedRow,
    Pair,
    ScoredRow,
    ScoreRequest,
    Server,
    Setup,
)
from gaudi_models.errors import GaudiModelsError, OptionError, first_broken, hidden
from gaudi_models.inputs.checkpoint import Checkpoint
from gaudi_models.inputs.text import load_tokenizer

KEY_VARIABLE = "OPENAI_API_KEY"
_RETRIES = 3
_PAUSE_SECONDS = 0.5  # doubles from one retry to the next
_TRANSIENT = (429, 500, 502, 503, 504)
_REFUSED = (400, 422, 501)
_AT_ONCE = 8  # requests, so that the server batches unequal prompts
_QUOTED = 300  # characters of a server's complaint


class _Transient(GaudiModelsError):
    """The same request may be answered the next time."""


class _Refused(GaudiModelsError):
    """The server does not take a request of this kind."""


class ServerEngine(Engine):
    loads_checkpoints = False
    takes_min_p = True
    takes_stop_tokens = False  # the API has stop strings only
    reports_raw_logprobs = False  # vLLM's first engine reports them after temperature and filters

    def __init__(self, server: Server, checkpoint: Checkpoint | None = None) -> None:
        self._server, self._checkpoint, self._key = server, checkpoint, os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise OptionError(f"{KEY_VARIABLE} holds characters that no key has")
        self._session = requests.Session()
        self._model = server.model or self._only_model()

    @classmethod
    def cannot(cls, setup: Setup) -> str | None:
        assert setup.engine.server
        dtype = setup.engine.server.dtype
        as_it_is = setup.world_size == 1 and setup.options == RunOptions(
            attention="flash", dtype=setup.options.dtype, engine_rounds=setup.engine.rounds
        )
        return first_broken(
            (as_it_is, "a client cannot set a server's kernels, cache or ranks"),
            (setup.options.dtype == dtype, f"--server-dtype is {dtype}"),
        )

    @classmethod
    def identity(cls, choice: EngineChoice) -> str:
        assert choice.server
        return f"at {choice.server.base_url} {choice.server.model}".strip()

    @classmethod
    def open(cls, setup: Setup) -> "ServerEngine":
        assert setup.engine.server
        return cls(setup.engine.server, setup.checkpoint())

    def describe(self) -> str:
        return f"the server at {self._server.base_url}, model {self._model!r}"

    def generate(self, request: Request) -> list[GeneratedRow]:
        def complete(row: int) -> GeneratedRow:
            body = {
                "model": self._model,
                "prompt": request.prompts[row],
                "max_tokens": request.max_new_tokens,
                "logprobs": TOP_TOKENS,
                "return_tokens_as_token_ids": True,
                **_sampling_fields(request.sampling, row),
            }
            return read_completion(self._ask("completions", body), self._server.base_url, lambda: self._token_bytes)

        with ThreadPoolExecutor(_AT_ONCE) as threads:
            return list(threads.map(complete, range(len(request.prompts))))

    def score(self, request: ScoreRequest) -> list[ScoredRow]:
        """The server lists its likeliest tokens and the given one, and no watched ones."""
        try:  # No text is shorter than this one, so a refusal cannot be for its length.
            self._echo(([0], [0]), request.top)
        except _Refused as error:
            raise CannotError(f"it gives no log-probabilities for a prompt: {error}") from None
        with ThreadPoolExecutor(_AT_ONCE) as threads:
            return list(threads.map(lambda pair: self._echo(pair, request.top), request.pairs))

    def _echo(self, pair: Pair, top: int) -> ScoredRow:
        body = {
            "model": self._model,
            "prompt": pair[0] + pair[1],
            "max_tokens": 1,  # Not every server takes 0.
            "echo": True,
            "logprobs": min(max(top, 1), TOP_TOKENS),
            "return_tokens_as_token_ids": True,
            **_sampling_fields(None, 0),
        }
        steps = read_echo(self._ask("completions", body), self._server.base_url, pair[0] + pair[1])[len(pair[0]) - 1 :]
        own = [step[token] for step, token in zip(steps, pair[1], strict=True)]
        is_greedy = all(value >= max(step.values()) for value, step in zip(own, steps, strict=True))
        return ScoredRow(sum(own), is_greedy, steps if top else [])

    @functools.cached_property
    def _token_bytes(self) -> TokenBytes:
        return token_bytes_of(load_tokenizer(self._checkpoint)) if self._checkpoint else {}

    def _only_model(self) -> str:
        listing = self._ask("models")
        try:
            names = [str(entry["id"]) for entry in listing["data"]]
        except (KeyError, TypeError):
            names = []
        if len(names) != 1:
            listed = self._quote(", ".join(names))
            raise OptionError(f"{self._server.base_url} lists the models {listed}; name one with --served-model")
        return names[0]

    def _ask(self, path: str, body: dict[str, Any] | None = None) -> Any:
        """urllib3's own retries end with the headers, so an answer that breaks off in its body needs this loop."""
        for retry in range(_RETRIES):
            with contextlib.suppress(_Transient):
                return self._ask_once(path, body)
            time.sleep(_PAUSE_SECONDS * 2**retry)
        return self._ask_once(path, body)

    def _ask_once(self, path: str, body: dict[str, Any] | None) -> Any:
        url, seconds = f"{self._server.base_url}/{path}", self._server.timeout
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        try:
            reply = self._session.request(
                "POST" if body else "GET", url, json=body, headers=headers, timeout=seconds, allow_redirects=False
            )
        except requests.RequestException as error:
            cause = getattr(error.args[0], "reason", error) if error.args else error
            raise _Transient(
                f"no answer from {url} in {_RETRIES + 1} tries of up to {seconds:g} s: {self._quote(str(cause))}"
            ) from None
        if reply.status_code != 200:
            hint = {401: f"; check {KEY_VARIABLE}", 404: "; does --base-url end in /v1?"}.get(reply.status_code, "")
            kinds = dict.fromkeys(_TRANSIENT, _Transient) | dict.fromkeys(_REFUSED, _Refused)
            kind = kinds.get(reply.status_code, GaudiModelsError)
            raise kind(f"{url} answered {reply.status_code}: {self._quote(reply.text)}{hint}")
        try:
            return reply.json()
        except ValueError:  # An answer that states no length can break off with no other sign.
            raise _Transient(f"{url} did not answer in JSON: {self._quote(reply.text)}") from None

    def _quote(self, text: str) -> str:
        """A server may echo the key, or send control characters."""
        return repr(hidden(text, self._key, "***")[:_QUOTED])


def _sampling_fields(sampling: Sampling | None, row: int) -> dict[str, Any]:
    """Every filter and penalty is named, since servers have defaults of their own."""
    neutral = {"top_k": -1, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0, "repeat_penalty": 1.0}
    if sampling is None:
        return neutral | {"temperature": 0.0}
    chosen = {"temperature": sampling.temperature, "top_k": sampling.top_k or -1, "top_p": sampling.top_p}
    return neutral | chosen | {"min_p": sampling.min_p, "seed": 1000 * sampling.seed + row}
