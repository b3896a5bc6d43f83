"""The outputs baseline: the fp32 reference's tokens and log-probabilities, and what each precision costs."""

from dataclasses import dataclass
from typing import ClassVar

from gaudi_models.request import Request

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
