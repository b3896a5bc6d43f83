"""What the ranks measure for the gates other than outputs."""

import hashlib
import json
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from gaudi_models.base.distance import NOT_FINITE

_RIGHT_OR_WRONG = ("acc", "acc_norm", "exact_match")
WINDOW = 512  # tokens
EVAL_TASKS = ("piqa", "winogrande", "lambada_openai", "arc_easy")


@dataclass(frozen=True)
class Answer:
    question: str  # a digest of the prompt and choices; the data itself is not stored
    correct: dict[str, bool]  # by metric
    loglikelihoods: list[float]
    bf16_drift: float = 0.0  # in a baseline: how far bf16 moves the reference's log-likelihoods


Answers = dict[str, list[Answer]]  # by task


def answers_from(samples: Mapping[str, Sequence[dict[str, Any]]]) -> Answers:
    """From the `samples` of lm-eval's results. These list a question once for each filter, and gsm8k has two."""

    def answer(alike: list[dict[str, Any]]) -> Answer:
        first = alike[0]
        responses = [each[0] if isinstance(each, list | tuple) else each for each in first["filtered_resps"]]
        asked = json.dumps([first["arguments"], first["filter"]], default=str)
        return Answer(
            question=hashlib.sha256(asked.encode()).hexdigest()[:10],
            correct={
                metric + (f",{sample['filter']}" if len(alike) > 1 else ""): bool(sample[metric])
                for sample in alike
                for metric in _RIGHT_OR_WRONG
                if metric in sample
            },
            loglikelihoods=[round(each, 5) for each in responses if isinstance(each, float)],
        )

    def by_question(rows: Sequence[dict[str, Any]]) -> Iterable[list[dict[str, Any]]]:
        found = defaultdict(list)
        for sample in rows:
            found[sample["doc_id"]].append(sample)
        return found.values()

    return {task: list(map(answer, by_question(rows))) for task, rows in samples.items()}


@dataclass(frozen=True)
class Measured:
    """One task or group of lm-eval."""

    questions: int
    scores: dict[str, float]  # by metric and filter


def measured_from(results: Mapping[str, Any]) -> dict[str, Measured]:
    def questions(name: str) -> int:
        own = results["n-samples"].get(name, {}).get("effective", 0)
        return own or sum(map(questions, results.get("group_subtasks", {}).get(name, ())))

    def scores(values: Mapping[str, Any]) -> dict[str, float]:
        return {key: float(value) for key, value in values.items() if "," in key and isinstance(value, int | float)}

    return {name: Measured(questions(name), scores(values)) for name, values in results["results"].items()}


@dataclass(frozen=True)
class Window:
    """Means over one stretch of WikiText-2."""

    text: str  # a digest
    kl: float
    agreement: float  # of the most likely token
    loss: float
    bf16_loss: float


@dataclass(frozen=True)
class Cost:
    windows: list[Window]
    answers: Answers
    bf16_answers: Answers

    def __post_init__(self) -> None:
        if len(self.windows) < 2:
            raise ValueError("a cost needs two windows or more")

    @property
    def is_finite(self) -> bool:
        figures = [figure for each in self.windows for figure in (each.kl, each.agreement, each.loss, each.bf16_loss)]
        answers = [each for side in (self.answers, self.bf16_answers) for task in side.values() for each in task]
        figures += [figure for answer in answers for figure in answer.loglikelihoods]
        return all(abs(figure) < NOT_FINITE for figure in figures)

    @property
    def kl(self) -> float:
        return fmean(each.kl for each in self.windows)

    @property
    def perplexities(self) -> tuple[float, float]:
        """In bf16, and quantised."""
        losses = fmean(each.bf16_loss for each in self.windows), fmean(each.loss for each in self.windows)
        return math.exp(min(losses[0], 700)), math.exp(min(losses[1], 700))

    @property
    def perplexity_increase(self) -> float:
        """In percent."""
        return 100 * (self.perplexities[1] / self.perplexities[0] - 1)


@dataclass(frozen=True)
class Timing:
    """Seconds, for one run."""

    first_token: float
    decode: float  # per step
    probe: float = 0.0  # 0: none ran
    output_token: float = 0.0  # of a server under load: the whole run's, for each token of all its answers


@dataclass(frozen=True)
class Timed:
    device: str
    software: dict[str, str]
    runs: list[Timing]
    peak_memory: int = 0  # bytes; 0 on a device that has none of its own


@dataclass(frozen=True)
class Traffic:
    """What one request with no stop tokens asked of the emulated card."""

    device: str
    steps: int
    compilations: int
    launches: int
    waits: int


@dataclass(frozen=True)
class Batch:
    input_ids: list[list[int]]
    attention_mask: list[list[int]]
    labels: list[list[int]]


@dataclass(frozen=True)
class Recipe:
    """AdamW at its defaults, on the batches in turn."""

    batches: list[Batch]
    steps: int
    learning_rate: float
    router_loss: bool = False


def drift(one: Answer, other: Answer) -> float:
    return fmean([abs(a - b) for a, b in zip(one.loglikelihoods, other.loglikelihoods, strict=True)] or [0])
