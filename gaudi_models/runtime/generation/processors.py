"""Settings that transformers' own logits processors apply. They read the text so far, so they run on the host."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from gaudi_models.base.request import Penalties, Processors, Request
from gaudi_models.errors import OptionError
from gaudi_models.runtime.backends.base import Backend
from gaudi_models.runtime.generation.sampling import warpers

Processor = Callable[[Tensor, Tensor], Tensor]


class HostPenalizer:
    """Takes a `Penalizer`'s place, and the sampler's filters too, since their order matters."""

    def __init__(
        self, request: Request, prompts: Sequence[list[int]], inputs: Sequence[list[int]], copies: int, backend: Backend
    ) -> None:
        """`inputs` are the prompts with any padding that the caller gave. Each has `copies` rows."""
        self._backend, self._copies = backend, copies
        self._texts = [text for text in inputs for _ in range(copies)]
        self._chains = [list(_chain(request, *pair)) for pair in zip(prompts, inputs, strict=True)]

    def __call__(self, scores: Tensor) -> Tensor:
        """[rows, V]."""
        done = []
        for index, part in enumerate(scores.to("cpu", copy=True).split(self._copies)):
            texts = torch.tensor(self._texts[index * self._copies : (index + 1) * self._copies], dtype=torch.int64)
            for processor in self._chains[index]:
                part = processor(texts, part)
            done.append(part)
        return torch.cat(done).to(self._backend.device)

    def note(self, tokens: Tensor, parents: Tensor | None = None) -> None:
        """Each row's new token, and the row that it goes on from."""
        self._backend.flush()
        rows = range(len(self._texts)) if parents is None else parents.tolist()
        self._texts = [[*self._texts[row], token] for row, token in zip(rows, tokens.tolist(), strict=True)]


def _chain(request: Request, prompt: list[int], given: list[int]) -> Iterator[Processor]:
    """In transformers' order."""
    import transformers

    penalties, start = request.penalties or Penalties(), len(given)
    settings, stops = penalties.processors or Processors(), [token for token in request.stop_token_ids if token >= 0]
    given_ids, prompt_ids = (torch.tensor([each], dtype=torch.int64) for each in (given, prompt))
    if settings.sequence_bias:
        yield transformers.SequenceBiasLogitsProcessor(dict(settings.sequence_bias))
    if settings.encoder_repetition_penalty != 1:
        favour = transformers.EncoderRepetitionPenaltyLogitsProcessor(settings.encoder_repetition_penalty, given_ids)
        yield lambda ids, scores: torch.cat([favour(ids, row) for row in scores.split(1)])  # version 4 sees one row
    if penalties.repetition != 1:
        repeat = transformers.RepetitionPenaltyLogitsProcessor(float(penalties.repetition))
        yield lambda ids, scores: repeat(torch.cat([prompt_ids.expand(len(ids), -1), ids[:, start:]], 1), scores)
    if settings.no_repeat_ngram_size:
        yield transformers.NoRepeatNGramLogitsProcessor(settings.no_repeat_ngram_size)
    if settings.encoder_no_repeat_ngram_size:
        yield transformers.EncoderNoRepeatNGramLogitsProcessor(settings.encoder_no_repeat_ngram_size, given_ids)
    if words := [list(word) for word in penalties.bad_words if len(word) > 1 or word[0] not in stops]:
        yield transformers.NoBadWordsLogitsProcessor(words, None)
    if settings.min_length and stops:
        yield transformers.MinLengthLogitsProcessor(settings.min_length, stops)
    if penalties.min_new_tokens and stops:
        yield transformers.MinNewTokensLengthLogitsProcessor(start, penalties.min_new_tokens, stops)
    if settings.forced_bos_token_id is not None:
        yield transformers.ForcedBOSTokenLogitsProcessor(settings.forced_bos_token_id)
    if settings.forced_eos_token_id:
        last = start + request.max_new_tokens
        yield transformers.ForcedEOSTokenLogitsProcessor(last, list(settings.forced_eos_token_id))
    if settings.remove_invalid_values:
        yield transformers.InfNanRemoveLogitsProcessor()
    if settings.exponential_decay_length_penalty and stops:
        yield transformers.ExponentialDecayLengthPenalty(settings.exponential_decay_length_penalty, stops, start)
    if penalties.suppressed:
        yield transformers.SuppressTokensLogitsProcessor(penalties.suppressed)
    if settings.begin_suppress_tokens:
        first = start + (start <= 1 and settings.forced_bos_token_id is not None)
        yield transformers.SuppressTokensAtBeginLogitsProcessor(settings.begin_suppress_tokens, first)
    if request.sampling:
        yield from warpers(request.sampling, settings)
    if settings.renormalize_logits:
        yield transformers.LogitNormalization()


def ends_with_one_of(stop_strings: Sequence[str], tokenizer: Any) -> Callable[[list[int]], bool] | None:
    """Returns a test of whether a text's last token completes one of the strings."""
    if not stop_strings:
        return None
    if tokenizer is None:
        raise OptionError("stop_strings needs the keyword tokenizer; pass stop_strings=None to switch it off")
    import transformers

    try:
        criteria = transformers.StopStringCriteria(tokenizer, list(stop_strings))
    except ValueError as error:
        raise OptionError(f"no tokens spell stop_strings = {list(stop_strings)}; change or remove it") from error
    return lambda text: bool(criteria(torch.tensor([text]), None))
