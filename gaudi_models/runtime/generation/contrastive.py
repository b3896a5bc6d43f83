"""Contrastive search (Su et al., 2022): of the likeliest tokens, prefer one that is unlike the text so far.

Each candidate is tried in a row of its own, and all rows of a prompt then go on from the winner's.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from gaudi_models.base.request import ContrastiveSearch, Request
from gaudi_models.runtime.backends.base import Backend
from gaudi_models.runtime.generation.decoding import OneRowEach, Penalize, Steer
from gaudi_models.runtime.generation.rows import Ends
from gaudi_models.runtime.generation.sequences import Sequences


class Contrastive(OneRowEach):
    def __init__(
        self, request: Request, sequences: Sequences, penalize: Penalize, backend: Backend, ends: Ends | None
    ) -> None:
        super().__init__(request, sequences, penalize, backend, ends)
        assert isinstance(request.search, ContrastiveSearch)
        self._width, self._alpha = request.search.width, request.search.alpha
        self._first_rows = backend.upload([prompt * self._width for prompt in range(len(request.prompts))])
        self._lengths = backend.upload([[len(prompt)] for prompt in request.prompts])
        self._logits: Tensor | None = None  # [B, V]

    def advance(self, steer: Steer) -> None:
        logits, width = self._start() if self._logits is None else self._logits, self._width
        probabilities, candidates = self.penalize(logits).softmax(-1).topk(width)  # [B, K]
        candidates = candidates.int().flatten()
        self.backend.flush()
        next_logits, hidden = self.sequences.extend(candidates)
        directions, slot = _unit(hidden).view(len(logits), width, -1), self.sequences.inputs.last
        slots = torch.arange(self._text.shape[1], device=slot.device)
        outside = (slots < self._starts) | (slots >= slot)
        likeness = (directions @ self._text.mT).masked_fill(outside[:, None], -1).amax(-1)
        merits = (1 - self._alpha) * probabilities - self._alpha * likeness
        winners = merits.masked_fill(probabilities == 0, -torch.inf).argmax(-1).int() + self._first_rows
        tokens, self._logits = candidates.index_select(0, winners), next_logits.index_select(0, winners)
        self._text.index_copy_(1, slot.long(), directions.flatten(0, 1).index_select(0, winners)[:, None])
        self.penalize.note(tokens)
        self.sequences.reorder(winners.repeat_interleave(width))
        self.rows.append(tokens)
        steer(logits, tokens)

    def _start(self) -> Tensor:
        logits, hidden = (each.index_select(0, self._first_rows) for each in self.sequences.start())
        self._text = F.pad(_unit(hidden), (0, 0, 0, self.sequences.plan.total - hidden.shape[1]))  # [B, slots, H]
        self._starts = self.sequences.inputs.last + 1 - self._lengths
        self.backend.flush()
        return logits


def _unit(hidden: Tensor) -> Tensor:
    return F.normalize(hidden.float(), dim=-1)
