"""Limits are multiples of the reference's own rounding noise. They never come from the engine under test."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy

from gaudi_models.base.distance import NOT_FINITE, Distances, beyond_routing, measure_name
from gaudi_models.errors import GaudiModelsError
from gaudi_models.suite.store.formats import Noise, ReferenceRow

MEAN_FACTOR = 2.5
STEP_FACTOR = 4.0
ROOM = 4.0  # A healthy accelerator may err twice as far as transformers does, and KL grows with the square.
# fp32's noise is one CPU library against itself, and other devices sum in other orders.
FP32_FACTOR = 8.0
FP32_FLOOR = 2e-4
ROUTING_FACTOR = 2.0
_STEPS_A_WIDE_FLIP = 64
# Past these a limit would let gross faults through. The stored baselines reach 0.0006 in fp32, and 0.07 under FP8.
_PLAUSIBLE_FP32_ERROR, _PLAUSIBLE_KL = 0.02, 0.5


@dataclass(frozen=True)
class Limits:
    mean: float
    step: float

    def share_of(self, errors: Distances) -> float:
        return max(float(errors.mean()) / self.mean, float(errors.max()) / self.step)


class Noises:
    """The noise of one workload's rows, in one precision."""

    def __init__(self, rows: Sequence[ReferenceRow], precision: str) -> None:
        self.precision, noises = precision, [row.noise[precision] for row in rows]
        self._mean, self._worst = fmean(noise.mean for noise in noises), max(noise.worst for noise in noises)
        self._rerun: list[float] = []  # its distances, beyond what the routers explain
        self.typical = math.inf  # Most steps of a healthy run are under this, whatever its routers did.
        if reruns := [noise.rerun for noise in noises if noise.rerun]:
            pairs = ((noise.rerun.distances, noise) for noise in noises if noise.rerun)
            self._rerun = [each for pair in pairs for each in beyond_flips(*pair, precision).tolist()]
            distances = [distance for rerun in reruns for distance in rerun.distances]
            self.typical = ROOM * max(float(numpy.quantile(distances, 0.75)), self._mean)
        # Without a rerun there is no test of direction, so the limits on size keep what sharpness they have.
        self._room = ROOM if len(reruns) == len(rows) and not any(each.rounds_coarsely for each in reruns) else 1.0
        self._rerun_mean, self._rerun_worst = fmean(self._rerun or [0]), max(self._rerun, default=0)

    def limits(self, row: ReferenceRow) -> Limits:
        """A row's own noise counts, but no less than the workload's: a few dozen steps may happen to be quiet."""
        precision, own = self.precision, row.noise[self.precision]
        mean, worst = max(own.mean, self._mean), self._worst
        if not math.isfinite(mean + worst + sum(own.routing + own.wide_routing)) or self._rerun_worst >= NOT_FINITE / 2:
            raise GaudiModelsError(f"transformers itself gives NaN or Inf in {precision} here, so there is no limit")
        plausible = _PLAUSIBLE_FP32_ERROR if precision == "float32" else _PLAUSIBLE_KL
        if mean > plausible and "_scores" not in precision:  # A run that asks for rounded scores asks for their cost.
            raise GaudiModelsError(
                f"transformers' own noise in {precision} is implausibly large here (mean {measure_name(precision)} "
                f"{mean:.2g}, where at most {plausible} is credible), so no limit could tell a fault from rounding"
            )
        if precision == "float32":
            return Limits(max(FP32_FACTOR * mean, FP32_FLOOR), max(FP32_FACTOR * worst, 2 * FP32_FLOOR))
        mean, worst = max(self._room * mean, self._rerun_mean), max(self._room * worst, self._rerun_worst)
        # One unlucky step weighs more in the mean of a short row, and must not fail it if it passes alone.
        steps = len(row.token_ids)
        return Limits(max(MEAN_FACTOR * mean + worst / steps, STEP_FACTOR * worst / steps), STEP_FACTOR * worst)


def beyond_flips(figures: Sequence[float], noise: Noise, precision: str) -> Distances:
    """Returns what is left of each step's figure after the allowance for its ties between experts."""
    near, wide = (
        beyond_routing(numpy.array(figures), ROUTING_FACTOR * numpy.array(costs[: len(figures)] or [0.0]), precision)
        for costs in (noise.routing, noise.wide_routing)
    )
    # Most steps have a wide tie and few of those flip, so only the steps that need it most are excused.
    gains = numpy.subtract(near, wide, out=numpy.zeros_like(near), where=wide < near)
    excused = numpy.argsort(-gains)[: math.ceil(len(figures) / _STEPS_A_WIDE_FLIP)]
    near[excused] = numpy.minimum(near, wide)[excused]
    return near
