"""What an engine is asked, and what it reports."""

import enum
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gaudi_models.base.options import RunOptions
from gaudi_models.base.request import Envelope, Request, Sampling
from gaudi_models.base.traffic import Wave
from gaudi_models.errors import GaudiModelsError

if TYPE_CHECKING:
    from torch import Tensor

    from gaudi_models.inputs.checkpoint import Checkpoint

NATIVE = "gaudi-models"
_CLOCK_TICK = 1e-6  # seconds

Pair = tuple[list[int], list[int]]  # a context and its continuation


class CannotError(GaudiModelsError):
    """An open engine finds that it lacks an ability. The case is reported as not run."""


class ServerFailure(GaudiModelsError):
    """A server that has been healthy dies, hangs or fails on a valid request. That is a regression."""


class ServerNaN(ServerFailure):
    """A server says that its figures are not finite."""


@dataclass(frozen=True)
class Server:
    base_url: str
    model: str = ""  # empty: the only one that it lists
    dtype: str = "bfloat16"
    timeout: float = 120.0  # seconds of silence
    context: int = 2**14  # No request is longer, whatever the server takes.
    load: int = 2**15  # A cache of more tokens is not filled.
    token_budget: int = 0  # the most tokens of one step; 0: it is found out
    concurrency: tuple[int, ...] = (1, 8)  # how many requests are in the server while it is timed


@dataclass(frozen=True)
class Launch:
    """How to start a server."""

    client: Server  # with no address yet
    python: str = ""  # empty: this interpreter
    flags: tuple[str, ...] = ()


@dataclass(frozen=True)
class EngineChoice:
    name: str = NATIVE
    python: str = ""  # empty: this interpreter
    server: Server | None = None
    rounds: tuple[str, ...] = ()  # what it rounds to FP8 beside the weights; see `RunOptions.engine_rounds`
    launch: Launch | None = None  # if the suite starts the server, in place of `server`
    tree: str = ""  # a folder of code that takes the place of what is installed

    @property
    def client(self) -> Server | None:
        """Returns the client's settings, if the engine is a server of either kind."""
        return self.launch.client if self.launch else self.server


@dataclass(frozen=True)
class Setup:
    """One case, as an engine sees it."""

    folder: str  # the checkpoint
    options: RunOptions
    world_size: int = 1
    engine: EngineChoice = EngineChoice()
    trusts_code: bool = False  # whether the checkpoint's own Python code may run
    reports: str = "reports"  # the folder for what it keeps, such as a log

    def checkpoint(self) -> "Checkpoint":
        from gaudi_models.inputs.checkpoint import Checkpoint

        return Checkpoint(Path(self.folder), self.trusts_code)


@dataclass(frozen=True)
class GeneratedRow:
    token_ids: list[int]  # new tokens only, with the stop token if there was one
    top_logprobs: list[dict[int, float]]  # per step: the most likely tokens, before any temperature or filter
    finish_reason: str  # "stop", "length", or "unknown" if only the start of the row could be read
    text: str | None = None  # what a user would read, from an engine that decodes it
    prompt_length: int | None = None  # in tokens, from an engine that says how many it read
    unread: int = 0  # how many more tokens it generated than `token_ids` holds


@dataclass(frozen=True)
class ForcedRequest:
    """The engine continues with the given tokens, whatever it would have chosen, so that steps line up."""

    request: Request
    token_ids: list[list[int]]  # [row][step]
    watched: list[list[list[int]]]  # [row][step]: the tokens whose log-probabilities are wanted
    top: int = 0  # This many of each step's likeliest tokens are wanted too.

    def tokens_at(self, step: int) -> list[int]:
        """A row that has ended repeats its last token."""
        return [row[min(step, len(row) - 1)] for row in self.token_ids]


@dataclass(frozen=True)
class ObservedRow:
    token_ids: list[int]  # as the engine returned them, so cut where it stopped the row
    finish_reason: str
    logprobs: list[list[float]]  # [step][watched token]
    chosen: list[int]  # [step]: the token that the engine would have gone on with
    chosen_logprobs: list[float]
    top_logprobs: list[dict[int, float]] = field(default_factory=list)  # [step], if the request has `top`


@dataclass(frozen=True)
class ScoreRequest:
    """It asks how likely each continuation is after its context."""

    pairs: list[Pair]
    top: int = 0  # This many of each step's likeliest tokens are wanted, or as many as the engine can list.
    watched: list[list[list[int]]] = field(default_factory=list)  # [pair][step]: more tokens to list, with `top`
    batch_size: int = 1
    buckets: tuple[int, ...] = ()  # widths to pad to, for an engine that compiles each shape
    quiet: bool = True  # If not, the engine may show its progress.


@dataclass(frozen=True)
class ScoredRow:
    loglikelihood: float  # of the whole continuation
    is_greedy: bool  # whether greedy decoding would produce it
    top_logprobs: list[dict[int, float]] = field(default_factory=list)  # [step], if the request has `top`


@dataclass(frozen=True)
class Pace:
    """The seconds that one request took."""

    first_token: float
    later_tokens: float
    steps: int


@dataclass(frozen=True)
class Counts:
    graphs: int
    cache_allocations: int
    collectives: int
    compiled_shapes: int | None  # None: the device does not tell
    positions: int  # of one row, through the model
    waits: int  # for the emulated card; 0 on other devices
    fallbacks: tuple[str, ...] = ()  # the ops that the host has computed for the card since the model was loaded
    rereads: int = 0  # of a row's whole text, as it outgrew LongRoPE's trained length

    def since(self, earlier: "Counts") -> "Counts":
        numbers = {name: now for name, now in vars(self).items() if isinstance(now, int)}
        return replace(self, **{name: now - getattr(earlier, name) for name, now in numbers.items()})


@dataclass(frozen=True)
class Observation:
    rows: list[ObservedRow]
    steps: int
    counts: Counts | None = None  # during this request, from an engine that keeps them


@dataclass(frozen=True)
class Fp8Use:
    scales: dict[str, float]  # of each point that is rounded and each weight; of a weight with several, the largest
    caches: list[str]  # the attention modules whose cache holds FP8
    attention_kept: dict[str, float] = field(default_factory=dict)  # by module: its share of a long, even tail
    by_channel: list[str] = field(default_factory=list)  # the weights that have a scale for each output


class Feature(str, enum.Enum):
    """What a server may lack."""

    STREAMS = "streaming"
    TEXT = "prompts as text"
    CHAT = "the chat route"
    ANSWERS = "n"
    STOP_TOKENS = "stop_token_ids"
    STOP_STRINGS = "stop strings"
    IGNORE_EOS = "ignore_eos"
    MIN_P = "min_p"
    PENALTIES = "presence and frequency penalties"
    REPETITION = "repetition_penalty"
    SEEDS = "seeds"
    PATTERNS = "structured output"
    RAW_LOGPROBS = "log-probabilities from before the temperature"
    SALT = "cache_salt"


@dataclass(frozen=True)
class Profile:
    """What is known of a server. A size that it does not tell is 0."""

    model: str  # its own name for it
    name: str = ""  # for the verdict
    software: str = ""
    is_vllm: bool = False
    context: int = 0
    block_size: int = 0
    cache_tokens: int = 0
    token_budget: int = 0
    cache_dtype: str = ""
    caches_prefixes: bool | None = None
    adapters: dict[str, str] = field(default_factory=dict)  # by name, where the server has it
    features: list[Feature] = field(default_factory=list)
    is_probed: bool = False
    counts_compilations: bool = False
    notes: list[str] = field(default_factory=list)  # for each of its verdicts

    def has(self, feature: Feature) -> bool:
        return feature in self.features


@dataclass(frozen=True)
class Reply:
    rows: list[GeneratedRow]  # none, if the call was cancelled
    prompt_token_ids: list[int] | None = None  # what the server made of a text or a chat
    cached_tokens: int | None = None
    new_tokens: int | None = None  # by its usage, of all the rows
    times: list[float] = field(default_factory=list)  # the seconds from the call to each piece of a stream
    sent: float = 0.0  # in seconds, by the client's own clock


@dataclass(frozen=True)
class Counters:
    """How far a server's own counters moved. One that it lacks is None."""

    cache_hits: int | None = None  # in tokens
    preemptions: int | None = None
    new_tokens: int | None = None
    steps: int | None = None  # that gave a token


@dataclass(frozen=True)
class Compiled:
    """What a server that has been warmed up compiled during one wave."""

    graphs: int  # on all its ranks
    buckets: list[str] = field(default_factory=list)  # those that it says it had not warmed up


@dataclass(frozen=True)
class Exchange:
    """Some traffic, and all that the server said to it."""

    profile: Profile
    waves: list[Wave]
    replies: list[list[Reply]]  # [wave][call]
    counters: Counters = Counters()
    compiled: list[Compiled] = field(default_factory=list)  # by wave, if that is counted


class Engine(ABC):
    """Made anew for each case, in each rank's process. Import heavy libraries inside `open`."""

    forces_greedy = False  # whether `observe` serves greedy requests; if not, the reference replays `generate`
    forces_sampled = False
    can_sample = True  # if not, chat cases are not run
    takes_stop_tokens = True  # if not, its rows end at the checkpoint's own EOS
    reports_raw_logprobs = True  # if not, they may follow temperature and filters, and then only the draws are judged
    # These abilities are optional. A case that needs a missing one is not run.
    can_search = False  # whether it follows a request's `search` and `penalties`
    takes_min_p = False  # whether it follows `Sampling.min_p`
    shows_draws = False  # whether it has `draws`, so that its sampler is compared exactly
    takes_adapters = False  # whether it follows `RunOptions.adapter`
    takes_embeddings = False  # whether it follows `RunOptions.input_embeds`
    splits_batches = False  # whether it follows `RunOptions.batch_split` and `decode_batch_split`
    rounds_to_fp8 = False  # whether it follows `RunOptions.fp8`, at the points where the reference rounds
    renders_prompts = False  # whether its users' text is encoded by this package
    keeps_counts = False  # whether its launches and waits on the emulated card are held to this package's budgets
    can_train = False  # whether this package's training loop runs its models
    can_segment = False  # whether this package's CLIPSeg is its own
    loads_checkpoints = True  # If not, it serves one checkpoint, and a cost's unquantised side is the reference.
    takes_traffic = False  # whether it has `profile` and `send`, and is judged by those
    starts_a_server = False  # If so, it runs in one process that holds all the cards, and has a server's options.

    backend: Any = None  # This package's `Backend`, if the engine runs on one.

    @classmethod
    def cannot(cls, setup: Setup) -> str | None:
        """Why this case cannot be served, if it cannot. It is then reported as not run."""
        return None

    @classmethod
    def identity(cls, choice: EngineChoice) -> str:
        """Returns what tells this deployment from others of the same engine. It keys thresholds, costs and history."""
        return ""

    @classmethod
    @abstractmethod
    def open(cls, setup: Setup) -> "Engine": ...

    @abstractmethod
    def describe(self) -> str:
        """The device and software, for the verdict."""

    @abstractmethod
    def generate(self, request: Request) -> list[GeneratedRow]:
        """One row for each prompt."""

    def observe(self, forced: ForcedRequest) -> Observation:
        raise NotImplementedError(f"{type(self).__name__} cannot be given tokens")

    def profile(self) -> Profile:
        raise NotImplementedError(f"{type(self).__name__} is no server")

    def send(self, waves: Sequence[Wave]) -> Exchange:
        raise NotImplementedError(f"{type(self).__name__} is no server")

    def draws(self, request: Request) -> list[tuple["Tensor", list[int]]]:
        """Returns each step's logits [rows, V] and drawn tokens.

        A draw is the first token, by id, at which the cumulative probability reaches `randint(1, 2**24) / 2**24`.
        Those numbers come from Python's `random.Random(seed)`, row by row and then step by step.
        """
        raise NotImplementedError(f"{type(self).__name__} does not show its draws")

    def score(self, request: ScoreRequest) -> list[ScoredRow]:
        """Returns one row for each pair. An engine that can be given tokens needs no code of its own for this."""
        from gaudi_models.engines.scoring import score_by_forcing

        return score_by_forcing(self, request)

    def time(self, request: Request) -> Pace:
        """Times `generate` for one token and then for all, since it does not tell when the first was ready."""
        started = time.perf_counter()
        self.generate(replace(request, max_new_tokens=1))
        first = time.perf_counter() - started
        rows = self.generate(request)
        later = max(time.perf_counter() - started - 2 * first, _CLOCK_TICK)
        return Pace(first, later, max(len(row.token_ids) + row.unread for row in rows))

    def generate_until(self, request: Request, enough: Callable[[list[list[int]]], bool]) -> list[list[int]]:
        """Returns each row's new tokens. It may stop as soon as they are `enough`."""
        if request.sampling and not self.can_sample:
            raise CannotError("it does not sample")
        rows = self.generate(request)
        if any(row.unread for row in rows):
            raise CannotError("it does not tell all the tokens that it generates")
        return [row.token_ids for row in rows]

    def spare_model(self) -> Any:
        """Returns what `open` takes as a second argument, to skip loading the same weights for the next case."""
        return None

    def generate_counted(self, request: Request) -> tuple[list[GeneratedRow], Observation | None]:
        """An engine that keeps counts adds an observation, which has only steps and counts."""
        return self.generate(request), None

    def fp8_use(self) -> Fp8Use | None:
        """Returns where it rounds to FP8, if it does."""
        return None

    def warm_up(self, envelope: Envelope, samplings: Sequence[Sampling | None]) -> None:  # noqa: B027
        """Before the requests, with their batch size and range of lengths."""

    def notes(self) -> list[str]:
        """Where this run does not do literally what its options say."""
        return []
