"""From settings in the words of generation_config.json to a way of decoding."""

from dataclasses import dataclass, fields, replace
from typing import Any

from pydantic import ValidationError

from gaudi_models.base.records import from_plain
from gaudi_models.base.request import (
    BeamSearch,
    ContrastiveSearch,
    Penalties,
    Processors,
    Request,
    Sampling,
    Search,
    require_rows,
)
from gaudi_models.errors import OptionError
from gaudi_models.inputs.checkpoint import Checkpoint
from gaudi_models.inputs.settings import Settings
from gaudi_models.runtime.generation.settings import custom_entries, refuse_unsupported, stored_settings, unsupported

_OF_SAMPLING = ("top_h", "typical_p", "epsilon_cutoff", "eta_cutoff")


@dataclass(frozen=True)
class Strategy:
    sampling: Sampling | None = None
    search: Search | None = None
    penalties: Penalties | None = None
    copies: int = 1  # rows that sample each prompt
    stop_strings: tuple[str, ...] = ()

    @property
    def answers_per_prompt(self) -> int:
        return self.search.returned if isinstance(self.search, BeamSearch) else self.copies

    def applied_to(self, request: Request) -> Request:
        require_rows(len(request.prompts) * self.copies)
        prompts = [prompt for prompt in request.prompts for _ in range(self.copies)]
        return replace(request, prompts=prompts, sampling=self.sampling, search=self.search, penalties=self.penalties)


def read_strategy(settings: Settings, seed: int) -> Strategy:
    refuse_unsupported(settings)
    strings = settings.values.get("stop_strings") or []
    strings = [strings] if isinstance(strings, str) else strings
    if not isinstance(strings, list | tuple) or not all(isinstance(each, str) and each for each in strings):
        raise settings.error("stop_strings", "must be a text, or a list of texts")
    return replace(_read_way(settings, seed), stop_strings=tuple(strings))


def changes_greedy_text(checkpoint: Checkpoint) -> bool:
    """Whether the checkpoint's own settings would keep a run with no decoding flags from following the model."""
    stored = stored_settings(checkpoint)
    greedy = Settings(stored.values | dict.fromkeys(custom_entries(stored)) | {"do_sample": False}, stored.source)
    return bool(unsupported(greedy) or greedy.has("stop_strings") or read_penalties(greedy))


def _read_way(settings: Settings, seed: int) -> Strategy:
    beams, returned = settings.integer("num_beams", 1), settings.integer("num_return_sequences", 1)
    top_k, alpha, penalties = (
        settings.integer("top_k", 0, minimum=0),
        settings.share("penalty_alpha", 0),
        read_penalties(settings),
    )
    if beams > 1 and alpha:
        raise OptionError("num_beams and penalty_alpha ask for two different searches; set one of them to None")
    if settings.flag("do_sample"):
        if beams > 1:
            raise OptionError("do_sample with num_beams above 1 is not supported; pass do_sample=False or num_beams=1")
        top_p, min_p = settings.share("top_p", 1), settings.share("min_p", 0)
        sampling = Sampling(settings.number("temperature", 1), top_k or None, top_p, seed, min_p)
        return Strategy(sampling, None, penalties, returned)
    if beams > 1:
        never = settings.values.get("early_stopping") == "never"
        stopping: Any = "never" if never else settings.flag("early_stopping")
        length_penalty = settings.values["length_penalty"] if settings.has("length_penalty") else 1.0
        if type(length_penalty) not in (int, float):
            raise settings.error("length_penalty", "must be a number")
        return Strategy(None, BeamSearch(beams, returned, length_penalty, stopping), penalties)
    if returned > 1:
        raise OptionError("num_return_sequences above 1 needs do_sample or num_beams")
    return Strategy(None, ContrastiveSearch(top_k, alpha) if alpha else None, penalties)


def read_penalties(settings: Settings) -> Penalties | None:
    words = settings.values.get("bad_words_ids") or []
    if not (isinstance(words, list) and all(isinstance(w, list) and all(type(t) is int for t in w) for w in words)):
        raise settings.error("bad_words_ids", "must be a list of lists of token ids")
    suppressed = tuple(settings.integers("suppress_tokens"))
    least = settings.integer("min_new_tokens", 0, minimum=0)
    found = Penalties(
        settings.number("repetition_penalty", 1),
        tuple(map(tuple, words)),
        least,
        suppressed,
        _read_processors(settings),
    )
    return None if found == Penalties() else found


def _read_processors(settings: Settings) -> Processors | None:
    """Those that would have no effect are left out, so that the run stays on the device."""
    values = {field.name: settings.values[field.name] for field in fields(Processors) if settings.has(field.name)}
    values["forced_eos_token_id"] = settings.token_ids("forced_eos_token_id")
    if isinstance(biases := values.get("sequence_bias"), dict):
        values["sequence_bias"] = list(biases.items())
    idle = [] if settings.flag("do_sample") else list(_OF_SAMPLING)
    if settings.has("min_new_tokens"):  # which goes first in transformers
        idle.append("min_length")
    try:
        found = from_plain(Processors, {name: value for name, value in values.items() if name not in idle})
    except ValidationError as error:
        problem = error.errors()[0]
        raise settings.error(str(problem["loc"][0]), f"is not valid: {problem['msg']}") from error
    return None if found == Processors() else found
