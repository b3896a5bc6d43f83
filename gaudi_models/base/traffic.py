"""What a server is asked: calls that each have their own settings, and that arrive in waves."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from gaudi_models.base.request import Request, Sampling

TOP_TOKENS = 20


@dataclass(frozen=True)
class Penalty:
    """Against the tokens so far, as the completions API has them."""

    presence: float = 0.0
    frequency: float = 0.0
    repetition: float = 1.0


@dataclass(frozen=True)
class Call:
    """One HTTP request."""

    prompt: list[int]  # what the model should read
    max_new_tokens: int
    sampling: Sampling | None = None  # None: greedy
    is_seeded: bool = False  # whether the sampling's seed is sent
    penalty: Penalty | None = None
    stop_token_ids: tuple[int, ...] = ()  # beside the checkpoint's EOS
    stop_strings: tuple[str, ...] = ()
    ignores_eos: bool = False
    text: str = ""  # It is sent in the prompt's place, and the server encodes it.
    messages: list[dict[str, str]] = field(default_factory=list)  # They go to the chat route in the prompt's place.
    answers: int = 1
    adapter: str = ""  # the server's name for it
    pattern: str = ""  # a regular expression that the answer is made to match
    listed: int = TOP_TOKENS  # how many of each step's likeliest tokens are reported; with 0, not even the chosen one
    echoes: bool = False  # If so, the prompt's own steps are reported, and not the new ones.
    streams: bool = False
    after: int = 0  # It is sent once the wave's first call has been answered in this many pieces.
    cancelled_at: int = 0  # The client hangs up after this many pieces.
    is_load: bool = False  # If so, its figures are not held to the reference.


@dataclass(frozen=True)
class Wave:
    """Calls that are in the server together. The next wave starts when all have been answered."""

    calls: list[Call]
    at_once: int = 0  # 0: all

    @classmethod
    def of(cls, request: Request) -> "Wave":
        """Each row draws with a seed of its own."""

        def call(row: int, prompt: list[int]) -> Call:
            sampling = request.sampling and replace(request.sampling, seed=1000 * request.sampling.seed + row)
            return Call(prompt, request.max_new_tokens, sampling, True, stop_token_ids=request.stop_token_ids)

        return cls([call(*each) for each in enumerate(request.prompts)])

    def with_each(self, **changes: object) -> "Wave":
        return replace(self, calls=[replace(call, **changes) for call in self.calls])  # type: ignore[arg-type]


def calls_in(waves: Iterable[Wave]) -> list[Call]:
    return [call for wave in waves for call in wave.calls]
