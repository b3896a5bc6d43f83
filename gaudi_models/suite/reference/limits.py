"""Limits are multiples of the reference's own rounding noise. They never come from the engine under test."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy

from gaudi_models.base.distance import Distances, measure_name
from gaudi_models.errors import GaudiModelsError
from gaudi_models.suite.store.formats import ReferenceRow

MEAN_FACTOR = 2.5
STEP_FACTOR = 4.0
# fp32's noise is one CPU library against itself, and other devices sum in other orders.
FP32_FACTOR = 8.0
FP32_FLOOR = 2e-4
ROUTING_FACTOR = 2.0
# Past these a limit would let gross faults through. The stored baselines reach 0.0006 in fp32, and 0.07 under FP8.
_PLAUSIBLE_FP32_ERROR, _PLAUSIBLE_KL = 0.02, 0.5


@dataclass(frozen=True)
class Limits:
    mean: float
    step: float

    def share_of(self, errors: Distances) -> float:
        return max(float(errors.mean()) / self.mean, float(errors.max()) / self.step)


def limits_for(row: ReferenceRow, workload: Sequence[ReferenceRow], precision: str) -> Limits:
    """A row's own noise, but no less than the workload's: a few dozen steps may happen to be quiet."""
    noises = [each.noise[precision] for each in workload]
    mean = max(row.noise[precision].mean, float(numpy.mean([noise.mean for noise in noises])))
    worst = max(noise.worst for noise in noises)
    if not math.isfinite(mean + worst + sum(row.noise[precision].routing)):
        raise GaudiModelsError(f"transformers itself gives NaN or Inf in {precision} here, so there is no limit")
    plausible = _PLAUSIBLE_FP32_ERROR if precision == "float32" else _PLAUSIBLE_KL
    if mean > plausible and "_scores" not in precision:  # A run that asks for rounded scores asks for their cost.
        raise GaudiModelsError(
            f"transformers' own noise in {precision} is implausibly large here (mean {measure_name(precision)} "
            f"{mean:.2g}, where at most {plausible} is credible), so no limit could tell a fault from rounding"
        )
    if precision == "float32":
        return Limits(max(FP32_FACTOR * mean, FP32_FLOOR), max(FP32_FACTOR * worst, 2 * FP32_FLOOR))
    # One unlucky step weighs more in the mean of a short row.
    return Limits(MEAN_FACTOR * mean + worst / len(row.token_ids), STEP_FACTOR * worst)
