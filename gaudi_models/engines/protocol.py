"""What an engine is asked, and what it reports."""

from dataclasses import dataclass

from gaudi_models.options import Request


@dataclass(frozen=True)
class ForcedRequest:
    """The engine continues with the given tokens, whatever it would have chosen, so that steps line up."""

    request: Request
    token_ids: list[list[int]]  # [row][step]
    watched: list[list[list[int]]]  # [row][step]: the tokens whose log-probabilities are wanted


@dataclass(frozen=True)
class ObservedRow:
    token_ids: list[int]  # as the engine returned them, so cut where it stopped the row
    finish_reason: str
    logprobs: list[list[float]]  # [step][watched token]
    chosen: list[int]  # [step]: the token that the engine would have gone on with
    chosen_logprobs: list[float]


@dataclass(frozen=True)
class Counts:
    graphs: int
    cache_allocations: int
    collectives: int
    compiled_shapes: int = 0

    def since(self, earlier: "Counts") -> "Counts":
        return Counts(*(now - then for now, then in zip(vars(self).values(), vars(earlier).values(), strict=True)))


@dataclass(frozen=True)
class Observation:
    rows: list[ObservedRow]
    steps: int
    counts: Counts  # during this request
