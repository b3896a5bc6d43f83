"""The baselines that belong to one checkpoint: outputs, lm-eval answers, the cost of quantisation and a loss curve."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar

from gaudi_models.base.request import Request
from gaudi_models.engines.measures import Answers, Cost, Recipe
from gaudi_models.suite.store.tables import Table

STORED_PRECISIONS = ("float32", "bfloat16", "bfloat16_scores")


@dataclass(frozen=True)
class Origin:
    checkpoint: str
    fingerprint: str
    method: str
    software: dict[str, str]


@dataclass(frozen=True)
class Rerun:
    """One run of transformers as another healthy accelerator might make it: products in parts, and routers free."""

    distances: list[float]  # per step
    errors: Table
    rounds_coarsely: bool = False  # If so, it rounds to FP8 or rounds its scores, which drowns the dtype's own noise.


@dataclass(frozen=True)
class Noise:
    """How far transformers itself strays from the reference in one precision, in that precision's measure."""

    mean: float
    worst: float
    routing: list[float]  # per step: what flipping the experts' near ties can cost; empty without experts
    rerun: Rerun | None = None  # fp32 has none, and nor have baselines without directions.
    wide_routing: list[float] = field(default_factory=list)  # per step: what wider ties can cost, where that is more


def direction_name(kind: str, layers: Sequence[int] = ()) -> str:
    if len(layers) > 1:
        return f"{kind} of layers {layers[0]} to {layers[-1]}"
    return f"{kind} of layer {layers[0]}" if layers else f"{kind} of every layer"


def direction_kind(name: str) -> str:
    return name.rpartition(" of ")[0]


@dataclass(frozen=True)
class ReferenceRow:
    prompt_token_ids: list[int]
    token_ids: list[int]
    text: str
    finish_reason: str
    noise: dict[str, Noise]  # by precision
    top_logprobs: list[dict[int, float]]  # per step, most likely first
    # By `direction_name`: how the log-probabilities move for each whole share by which that part is scaled.
    directions: dict[str, Table] = field(default_factory=dict)
    # By expert: the first position that any layer gives it, or -1.
    experts_from: list[int] = field(default_factory=list)

    def __post_init__(self) -> None:
        reruns = [noise.rerun for noise in self.noise.values() if noise.rerun]
        per_step = [each for noise in self.noise.values() for each in (noise.routing, noise.wide_routing)]
        per_step += [each.distances for each in reruns]
        if not self.token_ids or {len(self.top_logprobs), *map(len, filter(None, per_step))} != {len(self.token_ids)}:
            raise ValueError("token_ids, top_logprobs, routing and distances must have one entry for each step")
        if len({len(step) for step in self.top_logprobs}) != 1:
            raise ValueError("every step must list the same number of tokens")
        tables = [*self.directions.values(), *(each.errors for each in reruns)]
        if any(len(table) != len(self.token_ids) * self.width for table in tables):
            raise ValueError("directions and errors must have one byte for each token of each step")

    @property
    def width(self) -> int:
        """How many tokens each step lists."""
        return len(self.top_logprobs[0])

    def part(self, start: int, end: int, finish_reason: str) -> "ReferenceRow":
        """Returns these steps as a row of their own. The earlier ones join its prompt."""
        steps, cells = slice(start, end), slice(start * self.width, end * self.width)

        def cut(noise: Noise) -> Noise:
            rerun = noise.rerun and Rerun(
                noise.rerun.distances[steps], noise.rerun.errors[cells], noise.rerun.rounds_coarsely
            )
            return replace(noise, routing=noise.routing[steps], rerun=rerun, wide_routing=noise.wide_routing[steps])

        return ReferenceRow(
            self.prompt_token_ids + self.token_ids[:start],
            self.token_ids[steps],
            self.text,
            finish_reason,
            {precision: cut(noise) for precision, noise in self.noise.items()},
            self.top_logprobs[steps],
            {name: table[cells] for name, table in self.directions.items()},
            self.experts_from,
        )


@dataclass(frozen=True)
class ReferenceRequest:
    max_new_tokens: int
    pad_to: int
    pad_token_id: int
    stop_token_ids: tuple[int, ...]
    conversations: list[list[dict[str, str]]]  # what the prompts were rendered from, if anything
    rows: list[ReferenceRow]

    def request(self) -> Request:
        prompts = [row.prompt_token_ids for row in self.rows]
        return Request(prompts, self.max_new_tokens, self.pad_to, self.pad_token_id, self.stop_token_ids)


@dataclass(frozen=True)
class OutputBaseline:
    FOLDER: ClassVar[str] = "outputs"
    VERSION: ClassVar[int] = 1

    origin: Origin
    workloads: dict[str, list[ReferenceRequest]]


@dataclass(frozen=True)
class VariantBaseline:
    """One workload in one precision, for what an outputs baseline does not hold: FP8, float16, very long prompts."""

    FOLDER: ClassVar[str] = "variants"
    VERSION: ClassVar[int] = 1

    origin: Origin
    requests: list[ReferenceRequest]
    fp8_scales: dict[str, float]


@dataclass(frozen=True)
class ScoreBaseline:
    FOLDER: ClassVar[str] = "lm_eval"
    VERSION: ClassVar[int] = 1

    origin: Origin
    tasks: Answers


@dataclass(frozen=True)
class CostBaseline:
    FOLDER: ClassVar[str] = "cost"
    VERSION: ClassVar[int] = 1

    origin: Origin
    cost: Cost


@dataclass(frozen=True)
class Curve:
    losses: list[float]
    noise: dict[str, list[float]]  # by precision and step: how far transformers itself strays

    def __post_init__(self) -> None:
        if not self.losses or any(len(noise) != len(self.losses) for noise in self.noise.values()):
            raise ValueError("losses and noise must have one entry for each step")
        if not all(map(math.isfinite, self.losses)):
            raise ValueError("a loss is NaN or Inf")


@dataclass(frozen=True)
class TrainingBaseline:
    FOLDER: ClassVar[str] = "training"
    VERSION: ClassVar[int] = 1

    origin: Origin
    recipe: Recipe
    curve: Curve

    def __post_init__(self) -> None:
        if not self.recipe.batches or len(self.curve.losses) != self.recipe.steps:
            raise ValueError("there must be a batch, and one loss for each step")
