"""From settings in the words of generation_config.json to a way of decoding."""

import logging
from dataclasses import dataclass, replace
from typing import Any

from gaudi_models.checkpoint import Checkpoint
from gaudi_models.errors import OptionError
from gaudi_models.models.settings import Settings
from gaudi_models.request import BeamSearch, ContrastiveSearch, Penalties, Request, Sampling, Search, require_rows

logger = logging.getLogger(__name__)

KEYS = (
    *("do_sample", "temperature", "top_k", "top_p", "num_return_sequences"),
    *("num_beams", "length_penalty", "early_stopping", "penalty_alpha"),
    *("repetition_penalty", "bad_words_ids", "suppress_tokens", "min_new_tokens"),
)
# Each changes the text unless it has this value, and none is implemented.
UNSUPPORTED: dict[str, Any] = {
    **dict.fromkeys(("no_repeat_ngram_size", "min_length", "min_p", "epsilon_cutoff", "eta_cutoff"), 0),
    **dict.fromkeys(("typical_p", "num_beam_groups", "guidance_scale"), 1),
    **dict.fromkeys(("force_words_ids", "sequence_bias", "begin_suppress_tokens", "stop_strings"), None),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty"), None),
}


@dataclass(frozen=True)
class Strategy:
    sampling: Sampling | None = None
    search: Search | None = None
    penalties: Penalties | None = None
    copies: int = 1  # rows that sample each prompt

    @property
    def answers_per_prompt(self) -> int:
        return self.search.returned if isinstance(self.search, BeamSearch) else self.copies

    def applied_to(self, request: Request) -> Request:
        require_rows(len(request.prompts) * self.copies)
        prompts = [prompt for prompt in request.prompts for _ in range(self.copies)]
        return replace(request, prompts=prompts, sampling=self.sampling, search=self.search, penalties=self.penalties)


def warn_of_unsupported(checkpoint: Checkpoint) -> None:
    stored = checkpoint.generation_settings
    for key in (key for key, harmless in UNSUPPORTED.items() if stored.values.get(key) not in (None, harmless)):
        logger.warning("%s: %s is not supported, and is left out", stored.source, key)


def read_strategy(settings: Settings, seed: int) -> Strategy:
    beams, returned = settings.integer("num_beams", 1), settings.integer("num_return_sequences", 1)
    top_k, alpha, penalties = (
        settings.integer("top_k", 0, minimum=0),
        settings.share("penalty_alpha", 0),
        read_penalties(settings),
    )
    if beams > 1 and alpha:
        raise OptionError("num_beams and penalty_alpha ask for two different searches")
    if settings.flag("do_sample"):
        if beams > 1:
            raise OptionError("do_sample with num_beams above 1 is not supported")
        sampling = Sampling(settings.number("temperature", 1), top_k or None, settings.share("top_p", 1), seed)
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
    banned = (*map(tuple, words), *((token,) for token in settings.integers("suppress_tokens")))
    least = settings.integer("min_new_tokens", 0, minimum=0)
    found = Penalties(settings.number("repetition_penalty", 1), banned, least)
    return None if found == Penalties() else found
