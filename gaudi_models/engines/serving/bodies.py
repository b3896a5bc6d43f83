"""A call as the server's API spells it."""

from typing import Any

from gaudi_models.base.traffic import Call, Penalty
from gaudi_models.engines.protocol import Feature, Profile


def route_of(call: Call) -> str:
    return "chat/completions" if call.messages else "completions"


def body_of(call: Call, profile: Profile, salt: str) -> dict[str, Any]:
    """Calls with one `salt` share a prefix cache with each other alone, so no earlier run's blocks answer for them."""
    asked = {"messages": call.messages} if call.messages else {"prompt": call.text or call.prompt}
    penalty = call.penalty or Penalty()
    optional = {
        "logprobs": bool(call.listed) if call.messages else call.listed,
        "top_logprobs": call.messages and call.listed,
        "return_tokens_as_token_ids": bool(call.listed),
        "return_token_ids": bool(call.text or call.messages),
        "echo": call.echoes,
        "n": call.answers > 1 and call.answers,
        "stream": call.streams,
        "stream_options": call.streams and {"include_usage": True},
        "stop": list(call.stop_strings),
        "stop_token_ids": profile.has(Feature.STOP_TOKENS) and list(call.stop_token_ids),
        "ignore_eos": call.ignores_eos,
        "presence_penalty": penalty.presence,
        "frequency_penalty": penalty.frequency,
        "structured_outputs": call.pattern and {"regex": call.pattern},
        "cache_salt": profile.has(Feature.SALT) and salt,
    }
    body: dict[str, Any] = {"model": call.adapter or profile.model, **asked, "max_tokens": call.max_new_tokens}
    # Every filter is named, since servers have defaults of their own. llama.cpp spells the penalty in its own way.
    body |= dict.fromkeys(("repetition_penalty", "repeat_penalty"), penalty.repetition)
    return body | _sampling_fields(call) | {name: value for name, value in optional.items() if value}


def _sampling_fields(call: Call) -> dict[str, Any]:
    if not (sampling := call.sampling):
        return {"temperature": 0.0, "top_k": -1, "top_p": 1.0, "min_p": 0.0}
    filters = {"top_k": sampling.top_k or -1, "top_p": sampling.top_p, "min_p": sampling.min_p}
    return {"temperature": sampling.temperature, **filters} | ({"seed": sampling.seed} if call.is_seeded else {})
