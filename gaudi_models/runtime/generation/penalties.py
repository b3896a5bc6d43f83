"""The repetition penalty, bad words, suppressed tokens and a least length, on the device.

transformers' processors read the text so far, whose shape grows at each step. These keep a state of fixed shape.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from gaudi_models.base.request import Penalties, Request
from gaudi_models.runtime.backends.base import Backend

_ANY, _NONE = -1, -2  # in a bad word's opening, and before a row's first token


class Penalizer:
    def __init__(self, request: Request, texts: Sequence[list[int]], vocab_size: int, backend: Backend) -> None:
        """`texts` has each row's tokens so far."""
        self._penalties = penalties = request.penalties or Penalties()
        if penalties.repetition != 1:
            self._seen = _marked(texts, vocab_size).to(backend.device)
        # As in transformers, a stop token alone is no bad word.
        self._words = [word for word in penalties.bad_words if len(word) > 1 or word[0] not in request.stop_token_ids]
        self._words += [(token,) for token in penalties.suppressed]
        if self._words:
            length = max(map(len, self._words))
            words = [[_ANY] * (length + 1 - len(word)) + list(word) for word in self._words]
            self._openings, self._ends = backend.upload([w[:-1] for w in words]), backend.upload([w[-1] for w in words])
            self._tail = backend.upload([([_NONE] * length + text)[-length:] for text in texts])
        if penalties.min_new_tokens:
            stops = [token for token in request.stop_token_ids if 0 <= token < vocab_size]
            self._is_stop = _marked([stops], vocab_size).to(backend.device)
            self._too_short_by = backend.upload([penalties.min_new_tokens])

    def __call__(self, scores: Tensor) -> Tensor:
        """[rows, V]."""
        if (factor := self._penalties.repetition) != 1:
            scores = torch.where(self._seen, torch.where(scores < 0, scores * factor, scores / factor), scores)
        if self._words:
            begun = ((self._tail[:, None] == self._openings) | (self._openings == _ANY)).all(-1)  # [rows, words]
            banned = torch.zeros_like(scores).index_add(1, self._ends, begun.float())
            scores = scores.masked_fill(banned > 0, -torch.inf)
        if self._penalties.min_new_tokens:
            scores = scores.masked_fill(self._is_stop & (self._too_short_by > 0), -torch.inf)
        return scores

    def note(self, tokens: Tensor, parents: Tensor | None = None) -> None:
        """Each row's new token, and the row that it goes on from."""

        def followed(state: Tensor) -> Tensor:
            return state if parents is None else state.index_select(0, parents)

        if self._penalties.repetition != 1:
            self._seen = followed(self._seen).scatter(1, tokens.long()[:, None], True)
        if self._words:
            self._tail = torch.cat([followed(self._tail)[:, 1:], tokens[:, None]], 1)
        if self._penalties.min_new_tokens:
            self._too_short_by = self._too_short_by - 1


def _marked(texts: Sequence[list[int]], vocab_size: int) -> Tensor:
    """On the host, so that a prompt's length shapes nothing on the device."""
    marks = torch.zeros(len(texts), vocab_size, dtype=torch.bool)
    for row, text in zip(marks, texts, strict=True):
        row[text] = True
    return marks
