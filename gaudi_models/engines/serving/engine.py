"""A completions server of OpenAI's kind that reports log-probabilities by token id, as vLLM and llama.cpp do."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from gaudi_models.base.options import RunOptions
from gaudi_models.base.request import Request
from gaudi_models.base.traffic import TOP_TOKENS, Call, Wave
from gaudi_models.engines.protocol import (
    CannotError,
    Engine,
    EngineChoice,
    Exchange,
    GeneratedRow,
    Pair,
    Profile,
    Reply,
    ScoredRow,
    ScoreRequest,
    Server,
    ServerFailure,
    Setup,
)
from gaudi_models.engines.serving.connection import Connection, Refused
from gaudi_models.engines.serving.identity import identity_of, require_logprobs, stated_profile
from gaudi_models.engines.serving.metrics import read_metrics
from gaudi_models.engines.serving.omitted import TokenBytes, token_bytes_of
from gaudi_models.engines.serving.probing import greeting, probed
from gaudi_models.engines.serving.script import save_script
from gaudi_models.engines.serving.sending import Sender
from gaudi_models.errors import GaudiModelsError, first_broken
from gaudi_models.inputs.text import load_tokenizer

_AT_ONCE = 8  # requests, so that the server batches unequal prompts


class ServerEngine(Engine):
    loads_checkpoints = False
    takes_traffic = True

    def __init__(self, connection: Connection, setup: Setup) -> None:
        self._connection, self._setup = connection, setup
        stated = stated_profile(connection)
        require_logprobs(stated)
        self._sender = Sender(connection, self._described(stated), lambda: self._token_bytes)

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
        profile = Profile(choice.server.model)
        with contextlib.suppress(GaudiModelsError):  # The cases name the cause.
            profile = stated_profile(Connection(choice.server))
        return identity_of(profile, choice.server.base_url)

    @classmethod
    def open(cls, setup: Setup, spare: "ServerEngine | None" = None) -> "ServerEngine":
        """The last case's client serves on, since it knows the server, and that it has been healthy."""
        if spare:
            spare._setup = setup
            return spare
        assert setup.engine.server
        return cls(Connection(setup.engine.server), setup)

    def spare_model(self) -> "ServerEngine":
        return self

    def describe(self) -> str:
        return self._sender.profile.name

    def profile(self) -> Profile:
        if not self._sender.profile.is_probed:
            self._send([Wave([greeting(self._tokenizer)])])
            with self._saved_if_it_fails():
                found = replace(probed(self._sender, self._tokenizer), is_probed=True)
            self._sender = replace(self._sender, profile=found)
        return self._sender.profile

    def send(self, waves: Sequence[Wave]) -> Exchange:
        profile, before = self.profile(), read_metrics(self._connection)
        replies = self._send(waves)
        counters = read_metrics(self._connection).since(before)
        with self._saved_if_it_fails():  # A server frees a request's blocks after it has answered, and may die then.
            self._sender.follow_with(greeting(self._tokenizer))
        return Exchange(profile, list(waves), replies, counters)

    def generate(self, request: Request) -> list[GeneratedRow]:
        [replies] = self._send([replace(Wave.of(request), at_once=_AT_ONCE)])
        return [row for reply in replies for row in reply.rows]

    def score(self, request: ScoreRequest) -> list[ScoredRow]:
        """The server lists its likeliest tokens and the given one, and no watched ones."""

        def call(pair: Pair) -> Call:
            # Not every server takes 0 new tokens.
            return Call(pair[0] + pair[1], 1, listed=min(max(request.top, 1), TOP_TOKENS), echoes=True)

        try:  # No text is shorter than this one, so a refusal cannot be for its length.
            self._send([Wave([call(([0], [0]))])])
        except Refused as error:
            raise CannotError(f"it gives no log-probabilities for a prompt: {error}") from None
        [replies] = self._send([Wave(list(map(call, request.pairs)), _AT_ONCE)]) if request.pairs else [[]]
        return [_scored(pair, each.rows[0], request.top) for pair, each in zip(request.pairs, replies, strict=True)]

    def _described(self, stated: Profile) -> Profile:
        return replace(stated, name=identity_of(stated, self._connection.server.base_url))

    def _server_for_scripts(self) -> Server:
        return self._connection.server

    def _send(self, waves: Sequence[Wave]) -> list[list[Reply]]:
        with self._saved_if_it_fails():
            return self._sender.send(waves)

    @contextlib.contextmanager
    def _saved_if_it_fails(self) -> Iterator[None]:
        try:
            yield
        except ServerFailure as error:
            folder, server = Path(self._setup.reports), self._server_for_scripts()
            saved = save_script(folder, server, self._sender.profile, self._sender.sent, str(error))
            raise self._explained(error, saved) from None

    def _explained(self, error: ServerFailure, saved: str) -> GaudiModelsError:
        return type(error)(f"{error}; {saved}")

    @functools.cached_property
    def _tokenizer(self) -> Any:
        return load_tokenizer(self._setup.checkpoint())

    @functools.cached_property
    def _token_bytes(self) -> TokenBytes:
        return token_bytes_of(self._tokenizer)


def _scored(pair: Pair, row: GeneratedRow, top: int) -> ScoredRow:
    steps = row.top_logprobs[len(pair[0]) - 1 :]
    own = [step[token] for step, token in zip(steps, pair[1], strict=True)]
    is_greedy = all(value >= max(step.values()) for value, step in zip(own, steps, strict=True))
    return ScoredRow(sum(own), is_greedy, steps if top else [])
