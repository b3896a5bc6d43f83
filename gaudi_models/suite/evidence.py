"""The figures behind a verdict, for the report and for triage."""

from dataclasses import dataclass, field

from gaudi_models.suite.cases.edges import Edges

# What kind of thing is wrong. A crash's symptom is CRASH followed by the exception's name.
NUMBERS = "wrong numbers"
ENDING = "a wrong ending"
CHOICE = "a wrong choice of token"
DRAWS = "wrong draws"
MIN_P_DRAWS = "wrong draws under min_p"  # Some servers lack it, and declaring that must excuse no other filter.
PROMPT = "wrong prompt ids"
TEXT = "a wrong text"
COUNTS = "needless work"
SCORES = "worse lm-eval results"
FP8 = "a wrong use of FP8"
COST = "a higher cost of quantisation"
LOSS = "a wrong loss"
GRADIENTS = "wrong gradients"
SPEED = "a slowdown"
MEMORY = "more memory"
CRASH = "a crash with"
FAILURE = "a failed request"


@dataclass(frozen=True)
class Accuracy:
    measure: str
    mean: float  # of the worst row
    load: float  # the largest figure, as a share of its limit


@dataclass(frozen=True)
class Judged:
    """How many of a case's rows and steps were held to the reference, and how many were left out."""

    rows: int = 0
    steps: int = 0
    rows_left: int = 0
    steps_left: int = 0
    reasons: list[str] = field(default_factory=list)  # why they were left out


@dataclass(frozen=True)
class BadRow:
    """All counted from 0."""

    request: int
    row: int
    step: int
    token_ids: list[int] = field(default_factory=list)  # of a server's row, to some steps past that one


@dataclass(frozen=True)
class MarkedText:
    before: str
    token: str
    after: str


@dataclass(frozen=True)
class ShownRow:
    problem: str
    prompt: str  # its end
    reference: MarkedText
    engine: MarkedText
    errors: list[float]  # by step
    limit: float


@dataclass(frozen=True)
class Speed:
    machine: str  # names the file of its thresholds
    software: dict[str, str]
    fingerprint: str
    batch_size: int
    seconds: dict[str, list[list[float]]]  # by phase, round and run
    thresholds: dict[str, float] = field(default_factory=dict)  # seconds, by phase
    stale: bool = False  # far faster than its threshold
    imported: bool = False
    peak_memory: int = 0  # bytes, of the fullest card; 0 if it was not measured
    rival: str = ""  # what it was timed beside, in place of thresholds
    proposed: bool = False  # It had no thresholds yet, and these timings may become them.
    drift: str = ""  # what the history shows


@dataclass(frozen=True)
class Score:
    task: str
    metric: str
    questions: int
    right: int
    reference_right: int


@dataclass(frozen=True)
class Evidence:
    device: str = ""
    symptoms: list[str] = field(default_factory=list)  # the summary's comes first
    sizes: dict[str, float] = field(default_factory=dict)  # by symptom, the worst figure as a share of its limit
    accuracy: Accuracy | None = None
    judged: Judged = field(default_factory=Judged)
    bad_rows: list[BadRow] = field(default_factory=list)
    only_padded_rows: bool = False  # and a row without padding was right
    shown_rows: list[ShownRow] = field(default_factory=list)
    speed: Speed | None = None
    scores: list[Score] = field(default_factory=list)
    findings: dict[str, str] = field(default_factory=dict)  # by symptom, the words of its first problem
    gate: str = ""  # the one that found it, since throughput and cost check the outputs first
    visible: str = ""  # the smallest fault that a pass would have seen
    edges: Edges = field(default_factory=Edges)


@dataclass(frozen=True)
class LayerError:
    """That of the layer's operation which is furthest from the reference, for its limit."""

    layer: int
    operation: str
    error: float
    limit: float


@dataclass(frozen=True)
class Departure:
    layer: int | None  # None: before the first layer, or after the last
    operation: str
    phase: str  # "prefill" or "decode"
    ranks: list[int]  # empty: in their sum


@dataclass(frozen=True)
class Location:
    summary: str
    departure: Departure | None = None
    by_layer: list[LayerError] = field(default_factory=list)
    vanishes: bool = False  # under tracing
