"""A request in the words of generation_config.json, which is how a user asks for it."""

from dataclasses import asdict
from typing import Any

from gaudi_models.base.request import BeamSearch, Processors, Request


def generation_config(request: Request) -> dict[str, Any]:
    """Settings that the request leaves idle are absent, as they are from a user's file."""
    settings: dict[str, Any] = {
        "max_new_tokens": request.max_new_tokens,
        "pad_token_id": request.pad_token_id,
        "eos_token_id": list(request.stop_token_ids) or None,
        "do_sample": request.sampling is not None,
    }
    if sampling := request.sampling:
        settings |= {"temperature": sampling.temperature, "top_k": sampling.top_k or 0, "top_p": sampling.top_p}
        settings["min_p"] = sampling.min_p or None
    if isinstance(search := request.search, BeamSearch):
        settings |= {"num_beams": search.width, "num_return_sequences": search.returned}
        settings |= _changed(search, BeamSearch(search.width, search.returned))
    elif search:
        settings |= {"top_k": search.width, "penalty_alpha": search.alpha}
    if penalties := request.penalties:
        settings |= {
            "repetition_penalty": penalties.repetition if penalties.repetition != 1 else None,
            "bad_words_ids": list(map(list, penalties.bad_words)) or None,
            "min_new_tokens": penalties.min_new_tokens or None,
            "suppress_tokens": list(penalties.suppressed) or None,
        }
        settings |= _changed(penalties.processors or Processors(), Processors())
    return settings


def _changed(record: Any, defaults: Any) -> dict[str, Any]:
    return {name: value for name, value in asdict(record).items() if value != getattr(defaults, name)}
