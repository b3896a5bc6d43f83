"""What a model is asked for: prompts, and how to continue them."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Annotated, Literal

from pydantic import Field

from gaudi_models.base import limits
from gaudi_models.errors import OptionError


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    seed: int = 27
    min_p: float = 0.0  # Tokens below this share of the likeliest one's probability are ruled out.

    @property
    def reshapes(self) -> bool:
        """Whether draws come from anything but the model's own distribution."""
        return self != Sampling(seed=self.seed)

    def __post_init__(self) -> None:
        if not 0 < self.temperature < float("inf"):
            raise OptionError("--temperature must be positive; leave out --do_sample for greedy decoding")
        if self.top_k is not None and self.top_k < 1:
            raise OptionError("--top_k must be at least 1")
        if not 0 < self.top_p <= 1:
            raise OptionError("--top_p must be above 0 and at most 1")
        if not 0 <= self.min_p <= 1:
            raise OptionError("min_p must be from 0 to 1")


_Count = Annotated[int, Field(ge=0)]
_Share = Annotated[float, Field(ge=0, le=1)]
_Factor = Annotated[float, Field(gt=0, lt=math.inf)]
_Bias = tuple[Annotated[tuple[int, ...], Field(min_length=1)], Annotated[float, Field(le=math.inf)]]  # not NaN


@dataclass(frozen=True)
class Processors:
    """The settings that transformers' own logits processors apply, under the names of its GenerationConfig."""

    sequence_bias: tuple[_Bias, ...] = ()
    encoder_repetition_penalty: _Factor = 1.0
    no_repeat_ngram_size: _Count = 0
    encoder_no_repeat_ngram_size: _Count = 0
    min_length: _Count = 0
    forced_bos_token_id: int | None = None
    forced_eos_token_id: tuple[int, ...] = ()
    remove_invalid_values: bool = False
    exponential_decay_length_penalty: tuple[int, _Factor] | None = None
    begin_suppress_tokens: tuple[int, ...] = ()
    top_h: Annotated[float, Field(gt=0, le=1)] | None = None
    typical_p: Annotated[float, Field(gt=0)] = 1.0
    epsilon_cutoff: _Share = 0.0
    eta_cutoff: _Share = 0.0
    renormalize_logits: bool = False

    @property
    def token_ids(self) -> tuple[int, ...]:
        bos = () if self.forced_bos_token_id is None else (self.forced_bos_token_id,)
        biased = (token for tokens, _ in self.sequence_bias for token in tokens)
        return *bos, *self.forced_eos_token_id, *self.begin_suppress_tokens, *biased


@dataclass(frozen=True)
class Penalties:
    """Whatever changes a step's scores before a token is chosen."""

    repetition: float = 1.0  # on every token of a row so far; its padding does not count
    bad_words: tuple[tuple[int, ...], ...] = ()  # runs of token ids that are never completed
    min_new_tokens: int = 0  # before any stop token
    suppressed: tuple[int, ...] = ()  # never chosen; unlike a bad word, a stop token may be one
    processors: Processors | None = None

    def __post_init__(self) -> None:
        if not 0 < self.repetition < float("inf"):
            raise OptionError("--repetition_penalty must be positive")
        if not all(self.bad_words):
            raise OptionError("one of the bad words is empty")
        if settings := self.processors:
            for forced in (settings.forced_eos_token_id, (settings.forced_bos_token_id,)):
                if forced and set(forced) <= set(self.suppressed):
                    raise OptionError(f"token {forced[0]} is both forced and in suppress_tokens; remove one of the two")

    @property
    def token_ids(self) -> tuple[int, ...]:
        words = (token for word in self.bad_words for token in word)
        return *words, *self.suppressed, *(self.processors.token_ids if self.processors else ())


@dataclass(frozen=True)
class BeamSearch:
    width: int
    returned: int = 1  # for each prompt, best first
    length_penalty: float = 1.0
    early_stopping: bool | Literal["never"] = False

    def __post_init__(self) -> None:
        if not 1 <= self.returned <= self.width:
            raise OptionError(f"--num_return_sequences {self.returned} is more than --num_beams {self.width}")
        if not math.isfinite(self.length_penalty):
            raise OptionError("--length_penalty must be a finite number")


@dataclass(frozen=True)
class ContrastiveSearch:
    width: int  # the likeliest tokens that are tried at each step
    alpha: float  # how much a token's likeness to the text so far counts against it

    def __post_init__(self) -> None:
        if self.width < 2 or not 0 < self.alpha <= 1:
            raise OptionError("contrastive search needs a --penalty_alpha from 0 to 1, and a --top_k of at least 2")


Search = BeamSearch | ContrastiveSearch


Ending = tuple[list[int], str]  # a row's new tokens, and why it ended


def ending_of(tokens: list[int], stops: Collection[int]) -> Ending:
    """A row ends with its first stop token."""
    for step, token in enumerate(tokens):
        if token in stops:
            return tokens[: step + 1], "stop"
    return tokens, "length"


def require_rows(count: int) -> None:
    if count > limits.ROWS:
        raise OptionError(f"--batch_size, times beams or samples, makes {count:,} rows; the limit is {limits.ROWS:,}")


@dataclass(frozen=True)
class Request:
    """A batch of prompts, as token ids without padding, and how to continue them."""

    prompts: list[list[int]]
    max_new_tokens: int
    pad_to: int = 0  # pad on the left to at least this width
    pad_token_id: int = 0
    stop_token_ids: tuple[int, ...] = ()
    sampling: Sampling | None = None  # None: greedy
    search: Search | None = None
    penalties: Penalties | None = None

    def __post_init__(self) -> None:
        if not self.prompts or not all(self.prompts):
            raise OptionError("a prompt is empty: there is nothing to continue")
        if self.max_new_tokens < 1:
            raise OptionError("--max_new_tokens must be at least 1")
        if self.prompt_width + self.max_new_tokens > limits.TOKENS:
            lengths = f"a prompt of {self.prompt_width:,} tokens and --max_new_tokens {self.max_new_tokens}"
            raise OptionError(f"{lengths} are over the limit of {limits.TOKENS:,} tokens")
        require_rows(len(self.prompts) * (self.search.width if self.search else 1))
        if self.sampling and self.search:
            raise OptionError("--do_sample goes with neither --num_beams nor --penalty_alpha")

    def require_vocabulary(self, size: int) -> None:
        if self.search and self.search.width > size:
            raise OptionError(f"a search of width {self.search.width} is wider than the vocabulary of {size}")
        for prompt in (*self.prompts, [self.pad_token_id, *(self.penalties.token_ids if self.penalties else ())]):
            if not 0 <= min(prompt) <= max(prompt) < size:
                raise OptionError(f"a token id is outside this model's vocabulary of {size}")

    @property
    def prompt_width(self) -> int:
        return max(self.pad_to, *map(len, self.prompts))

    @property
    def follows_the_model(self) -> bool:
        """Whether each token is the model's likeliest, or a draw by its logits alone."""
        return not (self.search or self.penalties)

    @property
    def running_prompts(self) -> list[list[int]]:
        """One for each row of the batch that the model runs."""
        return [prompt for prompt in self.prompts for _ in range(self.search.width if self.search else 1)]

    @property
    def answers_per_prompt(self) -> int:
        return self.search.returned if isinstance(self.search, BeamSearch) else 1

    @property
    def answered_prompts(self) -> list[list[int]]:
        """One for each row that comes back."""
        return [prompt for prompt in self.prompts for _ in range(self.answers_per_prompt)]

    @property
    def decode_steps(self) -> int:
        """The last token is never fed back, except by contrastive search, which tries before it chooses."""
        return self.max_new_tokens - (not isinstance(self.search, ContrastiveSearch))

    def after_virtual(self, count: int) -> "Request":
        """With that many stand-ins for an adapter's virtual tokens, between each row's padding and its prompt."""
        prompts = [[self.pad_token_id] * count + prompt for prompt in self.prompts]
        return replace(self, prompts=prompts, pad_to=self.prompt_width + count) if count else self


@dataclass(frozen=True)
class Envelope:
    """The largest request that a warm-up prepares for. It says nothing of any request's tokens."""

    batch_size: int
    prompt_width: int
    max_new_tokens: int
    search: Search | None = None
    penalties: Penalties | None = None
    stop_token_count: int = 0  # beam search keeps more candidates for each

    def request(self, width: int, max_new_tokens: int, sampling: Sampling | None = None) -> Request:
        """One that never stops early."""
        prompts, stops = [[0] * width] * self.batch_size, (-1,) * self.stop_token_count
        return Request(prompts, max_new_tokens, 0, 0, stops, sampling, self.search, self.penalties)
