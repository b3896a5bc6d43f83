"""The training gate: the loss at each step, and the first step's gradients, against transformers in one process."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import median
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from gaudi_models.errors import GaudiModelsError
from gaudi_models.suite.baseline import Origin
from gaudi_models.suite.evidence import GRADIENTS, LOSS, NOT_FINITE, Accuracy, Evidence, Judged, brief, spell
from gaudi_models.suite.outcome import Outcome, Status

if TYPE_CHECKING:
    from torch import Tensor

# Times the reference's own error in the precision, and the least that is allowed.
_FACTORS = {"float32": 8.0}
_USUAL_FACTOR, _FLOOR = 4.0, 2e-4
_PROBLEMS_SHOWN = 10

Gradients = Mapping[str, "Tensor"]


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


class Measure(NamedTuple):
    symptom: str
    what: str
    error: float
    limit: float


def loss_errors(losses: Sequence[float], curve: Curve, precision: str) -> Iterator[Measure]:
    """Errors grow from step to step, and one step's noise may happen to be small, so each has the next one's too."""
    noise = curve.noise[precision]
    for step, (found, wanted) in enumerate(zip(losses, curve.losses, strict=True)):
        limit = _limit(max(noise[: 2 * step + 2]), precision)
        what = f"the loss at step {step + 1} is {found:.5f} against {wanted:.5f}: its error"
        yield Measure(LOSS, what, brief(abs(found - wanted)), limit)


def gradient_errors(
    found: Gradients, exact: Gradients, noise: Mapping[str, float], precision: str
) -> Iterator[Measure]:
    """From the head down, as the backward pass goes, so that the first wrong one is nearest the fault."""
    typical = median(noise.values())
    for name in sorted(exact.keys() - found.keys()):
        yield Measure(GRADIENTS, f"the gradient of {name} is missing: its error", NOT_FINITE, _FLOOR)
    for name in reversed(list(found)):
        error = brief(relative_error(found[name], exact[name]))
        what = f"the gradient of {name}: its relative error"
        yield Measure(GRADIENTS, what, error, _limit(max(noise[name], typical), precision))


def relative_error(found: "Tensor", exact: "Tensor") -> float:
    return ((found.float() - exact).norm() / exact.norm().clamp(min=1e-12)).item()


def judge_training(measures: Sequence[Measure], recipe: Recipe, device: str) -> Outcome:
    wrong = [each for each in measures if each.error > each.limit]
    worst = max(measures, key=lambda each: each.error / each.limit)
    accuracy = Accuracy("training error", worst.error, brief(worst.error / worst.limit))
    sizes: dict[str, float] = {}
    for each in wrong:
        sizes[each.symptom] = max(sizes.get(each.symptom, 0), min(brief(each.error / each.limit), NOT_FINITE))
    judged = Judged(sum(len(batch.input_ids) for batch in recipe.batches), recipe.steps)
    evidence = Evidence(device, list(sizes), sizes, accuracy, judged)
    if not wrong:
        return Outcome(Status.PASS, f"{accuracy.load:.0%} of the limit on {device}", evidence=evidence)
    lines = [f"{each.what} {spell(each.error)} is over the limit of {each.limit:.2g}" for each in wrong]
    details = [f"The first of {len(lines)} findings, on {device}:", *lines[:_PROBLEMS_SHOWN]]
    return Outcome(Status.REGRESSION, lines[0], "\n".join(details), evidence)


def _limit(noise: float, precision: str) -> float:
    if not math.isfinite(noise):
        raise GaudiModelsError(f"the reference itself gives NaN or Inf in {precision}, so it sets no limit")
    return max(_FACTORS.get(precision, _USUAL_FACTOR) * noise, _FLOOR)
