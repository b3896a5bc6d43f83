"""Beam search, by transformers' rules. The device picks the beams, and the host later works out which have ended."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from gaudi_models.base.request import BeamSearch, Request
from gaudi_models.runtime.backends.base import Backend
from gaudi_models.runtime.generation.decoding import Answer, Decoding, Penalize, Steer
from gaudi_models.runtime.generation.rows import Ends
from gaudi_models.runtime.generation.sequences import Sequences

_DEAD = -1e9


class _Candidate(NamedTuple):
    score: float
    parent: int  # a row of the batch
    token: int
    ends: bool = False


class Beams(Decoding):
    def __init__(
        self, request: Request, sequences: Sequences, penalize: Penalize, backend: Backend, ends: Ends | None
    ) -> None:
        super().__init__(request, sequences, penalize, backend, ends)
        assert isinstance(request.search, BeamSearch)
        self._width, count = request.search.width, len(request.prompts)
        # The copies of a prompt start alike, so only the first may have children.
        self._scores = backend.upload([[0.0] + [_DEAD] * (self._width - 1)] * count, torch.float32)
        self._first_rows = backend.upload([[prompt * self._width] for prompt in range(count)])
        self._stop_token_ids = backend.upload([*request.stop_token_ids, -1])
        self._results = [_Results(request, request.search, prompt * self._width) for prompt in range(count)]
        self._next: tuple[Tensor, Tensor] | None = None  # parents and tokens
        self._unread: list[tuple[Tensor, ...]] = []
        self._texts: list[list[int]] = [[] for _ in request.running_prompts]  # kept only for stop strings

    def advance(self, steer: Steer) -> None:
        if self._next is None:
            [logits] = self.sequences.start()
        else:
            self.sequences.reorder(self._next[0])
            [logits] = self.sequences.extend(self._next[1])
        width, vocab_size = self._width, logits.shape[1]
        totals = self.penalize(logits.log_softmax(-1)).view(-1, width, vocab_size) + self._scores[..., None]
        # Enough that `width` are left even if every beam's stop tokens are among them.
        scores, places = totals.flatten(1).topk(width * min(vocab_size, max(2, 1 + len(self.request.stop_token_ids))))
        parents, tokens = (places // vocab_size).int() + self._first_rows, (places % vocab_size).int()
        ends = (tokens[..., None] == self._stop_token_ids).any(-1)
        if self.ends:
            ends = ends | self._complete_a_stop_string(self.ends, parents, tokens)
        self._scores, going_on = (scores + ends * _DEAD).topk(width)
        kept = parents.gather(1, going_on), tokens.gather(1, going_on)
        self._next = kept[0].flatten(), kept[1].flatten()
        self.penalize.note(self._next[1], self._next[0])
        self.backend.flush()
        if self.ends:
            pairs = zip(*(each.tolist() for each in self._next), strict=True)
            self._texts = [[*self._texts[parent], token] for parent, token in pairs]
        self._unread.append((scores, parents, tokens, ends, self._scores, *kept))
        steer(logits, self._next[1])

    def _complete_a_stop_string(self, ends: Ends, parents: Tensor, tokens: Tensor) -> Tensor:
        pairs = zip(parents.flatten().tolist(), tokens.flatten().tolist(), strict=True)
        found = [ends(parent // self._width, [*self._texts[parent], token]) for parent, token in pairs]
        return self.backend.upload(found, torch.bool).view(tokens.shape)

    def read(self) -> bool:
        for step in self._unread:
            for results, *lists in zip(self._results, *(tensor.tolist() for tensor in step), strict=True):
                results.follow(list(map(_Candidate, *lists[:4]))[: self._width], list(map(_Candidate, *lists[4:])))
        self._unread.clear()
        return all(results.done for results in self._results)

    def answers(self) -> list[Answer]:
        return [answer for results in self._results for answer in results.best]


@dataclass
class _Results:
    """Of one prompt."""

    request: Request
    search: BeamSearch
    first_row: int
    done: bool = False
    _ended: list[Answer] = field(default_factory=list)  # best first
    _steps: list[list[_Candidate]] = field(default_factory=list)  # the beams that went on

    @property
    def best(self) -> list[Answer]:
        return self._ended[: self.search.returned]

    def follow(self, likeliest: list[_Candidate], going_on: list[_Candidate]) -> None:
        if self.done:
            return
        search, length, budget = self.search, len(self._steps) + 1, self.request.max_new_tokens
        self._ended += [self._answer(each) for each in likeliest if each.ends or length == budget]
        self._ended = sorted(self._ended, key=lambda answer: -(answer.score or 0))[: search.width]
        self._steps.append(going_on)
        if len(self._ended) == search.width:
            hoped_length = budget if search.early_stopping == "never" and search.length_penalty > 0 else length
            hope = going_on[0].score / hoped_length**search.length_penalty
            self.done = search.early_stopping is True or hope <= (self._ended[-1].score or 0)

    def _answer(self, last: _Candidate) -> Answer:
        line = [last]
        for beams in reversed(self._steps):
            line.append(beams[line[-1].parent - self.first_row])
        tokens, origins = [each.token for each in reversed(line)], [each.parent for each in reversed(line)]
        score = last.score / len(line) ** self.search.length_penalty
        return Answer(tokens, last.ends, origins, score)
