"""A way to choose tokens, step by step, and the simplest one: each row goes on with one token of its own."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from gaudi_models.base.request import Request
from gaudi_models.runtime.backends.base import Backend
from gaudi_models.runtime.generation.penalties import Penalizer
from gaudi_models.runtime.generation.processors import HostPenalizer
from gaudi_models.runtime.generation.rows import Ends, Rows
from gaudi_models.runtime.generation.sequences import Sequences

# Sees each step's logits [rows, V] and chosen tokens [rows], and returns the tokens to go on with.
# A search only lets it look.
Steer = Callable[[Tensor, Tensor], Tensor]
Penalize = Penalizer | HostPenalizer


@dataclass(frozen=True)
class Answer:
    token_ids: list[int]
    stopped: bool
    origins: list[int]  # for each token, the row of that step's logits that it was chosen from
    score: float | None = None  # of a beam


class Decoding(ABC):
    def __init__(
        self, request: Request, sequences: Sequences, penalize: Penalize, backend: Backend, ends: Ends | None
    ) -> None:
        self.request, self.sequences, self.penalize, self.backend = request, sequences, penalize, backend
        self.ends = ends

    @abstractmethod
    def advance(self, steer: Steer) -> None:
        """One more token, without waiting for the device."""

    @abstractmethod
    def read(self) -> bool:
        """Waits for the device, and says whether every prompt has its answer."""

    @abstractmethod
    def answers(self) -> list[Answer]:
        """As of the last read."""


class OneRowEach(Decoding):
    def __init__(
        self, request: Request, sequences: Sequences, penalize: Penalize, backend: Backend, ends: Ends | None
    ) -> None:
        super().__init__(request, sequences, penalize, backend, ends)
        self.rows = Rows(len(request.prompts), request.stop_token_ids, ends)

    def read(self) -> bool:
        self.rows.read()
        return all(self.rows.stopped)

    def answers(self) -> list[Answer]:
        rows = enumerate(zip(self.rows.token_ids, self.rows.stopped, strict=True))
        return [Answer(tokens, stopped, [row] * len(tokens)) for row, (tokens, stopped) in rows]


class TokenByToken(OneRowEach):
    """Greedy or sampled."""

    def __init__(
        self,
        request: Request,
        sequences: Sequences,
        penalize: Penalize,
        backend: Backend,
        ends: Ends | None,
        choose: Callable[[Tensor], Tensor],
    ) -> None:
        super().__init__(request, sequences, penalize, backend, ends)
        self._choose = choose
        self._tokens: Tensor | None = None

    def advance(self, steer: Steer) -> None:
        [logits] = self.sequences.start() if self._tokens is None else self.sequences.extend(self._tokens)
        tokens = self._choose(self.penalize(logits))
        self.penalize.note(tokens)
        self.backend.flush()
        self._tokens = steer(logits, tokens)
        self.rows.append(self._tokens)
