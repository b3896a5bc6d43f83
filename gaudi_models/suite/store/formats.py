"""The baselines that belong to one checkpoint: outputs, lm-eval answers, the cost of quantisation and a loss curve."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from gaudi_models.base.request import Request
from gaudi_models.engines.measures import Answers, Cost

if TYPE_CHECKING:
    pass
from gaudi_models.engines.measures import Recipe

STORED_PRECISIONS = ("float32", "bfloat16", "bfloat16_scores")


@dataclass(frozen=True)
class Origin:
    checkpoint: str
    fingerprint: str
    method: str
    software: dict[str, str]


@dataclass(frozen=True)
class Noise:
    """How far transformers itself strays from the reference in one precision, in that precision's measure."""

    mean: float
    worst: float
    routing: list[float]  # per step: what flipping the experts' near ties can cost; empty without experts


@dataclass(frozen=True)
class ReferenceRow:
    prompt_token_ids: list[int]
    token_ids: list[int]
    text: str
    finish_reason: str
    noise: dict[str, Noise]  # by precision
    top_logprobs: list[dict[int, float]]  # per step, most likely first

    def __post_init__(self) -> None:
        lengths = {len(self.top_logprobs), *(len(noise.routing) for noise in self.noise.values() if noise.routing)}
        if not self.token_ids or lengths != {len(self.token_ids)}:
            raise ValueError("token_ids, top_logprobs and routing must have one entry for each step")
        if len({len(step) for step in self.top_logprobs}) != 1:
            raise ValueError("every step must list the same number of tokens")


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
