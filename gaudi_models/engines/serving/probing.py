"""Finding out which of the API's fields take effect on a server. Many answer 200 to a field that they do not know.

A field that vLLM has always had is not probed there, so a vLLM that ignores it fails its case.
"""

import math
import re
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from gaudi_models.base.request import Sampling
from gaudi_models.base.traffic import Call, Penalty
from gaudi_models.engines.protocol import Feature, GeneratedRow, Profile, ServerFailure, ServerNaN
from gaudi_models.engines.serving.connection import Refused
from gaudi_models.engines.serving.metrics import read_metrics
from gaudi_models.engines.serving.sending import Sender
from gaudi_models.errors import GaudiModelsError

_OPENING, _STEPS = "Once upon a time", 12
_PATTERN = "[0-9]{2}-[a-z]{2}"
_EVEN = Sampling(temperature=2.0, top_k=8, seed=7)
_OF_EVERY_VLLM = {*Feature} - {Feature.CHAT, Feature.PATTERNS, Feature.RAW_LOGPROBS, Feature.SALT}
_BLOCKS_PROBED = (3, 9, 33, 129)
_POLLING_SECONDS = 0.02


def greeting(tokenizer: Any) -> Call:
    """The least that a server must serve."""
    return Call(tokenizer.encode(_OPENING), 1)


def probed(sender: Sender, tokenizer: Any) -> Profile:
    """Returns the sender's profile with its features and its token budget."""
    found = []
    for feature, probe in _Probes(sender, tokenizer).by_feature().items():
        if (sender.profile.is_vllm and feature in _OF_EVERY_VLLM) or _holds(probe, sender, tokenizer):
            found.append(feature)
    sender = replace(sender, profile=replace(sender.profile, features=found))
    return replace(sender.profile, token_budget=sender.profile.token_budget or _token_budget(sender, tokenizer))


def _holds(probe: Callable[[], object], sender: Sender, tokenizer: Any) -> bool:
    try:
        return bool(probe())
    except Refused:
        return False
    except GaudiModelsError as error:
        if isinstance(error, ServerNaN) or (isinstance(error, ServerFailure) and sender.profile.is_vllm):
            raise
    sender.ask(greeting(tokenizer))  # Some servers refuse with 500. This one must have survived it.
    return False


class _Probes:
    def __init__(self, sender: Sender, tokenizer: Any) -> None:
        every = replace(sender.profile, features=[Feature.STOP_TOKENS])
        self._sender, self._plain = replace(sender, profile=every), replace(greeting(tokenizer), max_new_tokens=_STEPS)
        self._usual = self._row()

    def by_feature(self) -> dict[Feature, Callable[[], object]]:
        usual, chat = self._usual, [{"role": "user", "content": _OPENING}]
        return {
            Feature.SALT: self._salt,
            Feature.RAW_LOGPROBS: self._raw_logprobs,
            Feature.STREAMS: lambda: self._sender.ask(replace(self._plain, streams=True)).times,
            Feature.TEXT: lambda: self._row(text=_OPENING, max_new_tokens=1),
            Feature.CHAT: lambda: self._row(messages=chat, max_new_tokens=1),
            Feature.ANSWERS: lambda: len(self._sender.ask(replace(self._plain, answers=2, sampling=_EVEN)).rows) == 2,
            Feature.STOP_TOKENS: lambda: self._stops(stop_token_ids=tuple(usual.token_ids[:3])),
            Feature.STOP_STRINGS: lambda: self._stops(stop_strings=tuple(re.findall("[!-~]", usual.text or "")[:3])),
            Feature.IGNORE_EOS: lambda: False,  # llama.cpp's takes the EOS out of the distribution instead.
            Feature.MIN_P: lambda: self._row(sampling=Sampling(min_p=0.5), max_new_tokens=1),
            Feature.PENALTIES: lambda: self._changes(Penalty(presence=-2.0, frequency=-2.0)),
            Feature.REPETITION: lambda: self._changes(Penalty(repetition=0.2)),
            Feature.SEEDS: lambda: self._seeded() == self._seeded(),
            Feature.PATTERNS: lambda: re.fullmatch(_PATTERN, self._row(pattern=_PATTERN, listed=0).text or ""),
        }

    def _row(self, **changes: Any) -> GeneratedRow:
        if len(rows := self._sender.ask(replace(self._plain, **changes)).rows) != 1:
            raise GaudiModelsError(f"the server answered one prompt with {len(rows)} rows")
        return rows[0]

    def _salt(self) -> object:
        salted = replace(self._sender, profile=replace(self._sender.profile, features=[Feature.SALT]))
        return salted.ask(replace(self._plain, max_new_tokens=1))

    def _raw_logprobs(self) -> bool:
        """A temperature of 2 halves the gaps between figures that follow it."""
        warm = self._row(sampling=Sampling(temperature=2.0), max_new_tokens=1)
        gaps = [sorted(row.top_logprobs[0].values(), reverse=True) for row in (self._usual, warm)]
        count = min(map(len, gaps))
        usual, found = (each[0] - each[count - 1] for each in gaps) if count else (0, 0)
        return usual > 0 and math.isclose(usual, found, rel_tol=0.2)

    def _stops(self, **changes: Any) -> bool:
        row = self._row(listed=0, **changes)
        return row.finish_reason == "stop" and (row.text or "") != (self._usual.text or "")

    def _changes(self, penalty: Penalty) -> bool:
        return self._row(penalty=penalty).token_ids != self._usual.token_ids

    def _seeded(self) -> list[int]:
        return self._row(sampling=_EVEN, is_seeded=True).token_ids


def _token_budget(sender: Sender, tokenizer: Any) -> int:
    """No route tells it. A prompt that is read in chunks holds a part of its blocks between two steps, though."""
    profile, opening = sender.profile, greeting(tokenizer)
    if not (profile.cache_tokens and profile.has(Feature.SALT)):
        return 0
    longest = min(profile.context, sender.connection.server.context) - 1
    for length in sorted({min(count * profile.block_size, longest) for count in _BLOCKS_PROBED}):
        if length < 1 or read_metrics(sender.connection).cache_usage:  # Others are using the server.
            return 0
        held = set()
        with ThreadPoolExecutor(1) as thread:
            reply = thread.submit(sender.ask, Call((opening.prompt * length)[:length], 1, listed=0))
            while not reply.done():
                # One block of the cache is never used.
                usable = profile.cache_tokens // profile.block_size - 1
                held.add(round(read_metrics(sender.connection).cache_usage * usable) * profile.block_size)
                time.sleep(_POLLING_SECONDS)
        reply.result()
        if chunks := [each for each in held if 0 < each < length]:
            return min(chunks)
    return 0
