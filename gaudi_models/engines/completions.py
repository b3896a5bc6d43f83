"""Reading a completions server's answer, in vLLM's layout or llama.cpp's."""

from typing import Any

from gaudi_models.engines.protocol import GeneratedRow
from gaudi_models.errors import GaudiModelsError

_ID_PREFIX = "token_id:"


def read_completion(answer: Any, source: str) -> GeneratedRow:
    try:
        choice = answer["choices"][0]
        logprobs, reason = choice["logprobs"], str(choice["finish_reason"])
        if not logprobs:
            raise GaudiModelsError(f"{source} reports no log-probabilities")
        if "content" in logprobs:
            row = _from_entries(logprobs["content"], answer["usage"]["completion_tokens"], reason)
        else:
            steps = [{_id(token): float(value) for token, value in top.items()} for top in logprobs["top_logprobs"]]
            row = GeneratedRow([_id(token) for token in logprobs["tokens"]], steps, reason)
    except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
        raise GaudiModelsError(
            f"{source} did not answer with a completion that has log-probabilities by token id ({error!r:.100})"
        ) from error
    return row


def _id(token: str) -> int:
    if not token.startswith(_ID_PREFIX):
        raise ValueError(f"{token!r} is text")
    return int(token.removeprefix(_ID_PREFIX))


def _from_entries(entries: list[dict[str, Any]], generated: int, reason: str) -> GeneratedRow:
    if len(entries) < generated:
        # llama.cpp leaves out a token that ends inside a character, so the steps line up only until then.
        gap = next((step for step, entry in enumerate(entries) if not entry["token"].isascii()), len(entries))
        entries, reason = entries[:gap], "unknown"
    steps = [{int(top["id"]): float(top["logprob"]) for top in entry["top_logprobs"]} for entry in entries]
    return GeneratedRow([int(entry["id"]) for entry in entries], steps, reason)
