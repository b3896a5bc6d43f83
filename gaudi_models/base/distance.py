"""How far one step's distribution is from the reference's, seen through the reference's top tokens."""

import math
from typing import TYPE_CHECKING

import numpy
from numpy.typing import ArrayLike, NDArray

if TYPE_CHECKING:
    from torch import Tensor

Distances = NDArray[numpy.float64]

# Stored log-probabilities have five decimals, so a smaller remainder is rounding and not signal.
_REMAINDER_FLOOR = 1e-4
GARBAGE_KL = 1.0  # A row whose mean is over this is ruined.
NOT_FINITE = 1e30  # stands for NaN and infinity, which JSON cannot hold


def measure_name(precision: str) -> str:
    return "log-probability error" if precision == "float32" else "KL"


def distances(reference: ArrayLike, observed: ArrayLike, precision: str) -> Distances:
    """Log-probabilities [..., steps, tokens] give one figure per step; NaN counts as infinitely far."""
    expected, found = numpy.asarray(reference, numpy.float64), numpy.asarray(observed, numpy.float64)
    with numpy.errstate(all="ignore"):
        # In fp32, KL would drown in its own rounding.
        result = numpy.abs(expected - found).max(-1) if precision == "float32" else _kl(expected, found)
    return numpy.where(numpy.isnan(result), numpy.inf, result)


def beyond_routing(found: Distances, routing: ArrayLike, precision: str) -> Distances:
    """What is left of each step's distance after the part that flipped experts can explain."""
    power = 1 if precision == "float32" else 2  # KL grows with the square of an error
    return numpy.maximum(found ** (1 / power) - numpy.asarray(routing) ** (1 / power), 0) ** power


def kl_terms(log_p: Distances, log_q: Distances | float) -> Distances:
    """Each term is positive, so rounding cannot cancel an error, and some of them are a bound on their sum."""
    p, q = numpy.exp(log_p), numpy.exp(log_q)
    return p * (log_p - log_q) - p + q


def _kl(expected: Distances, found: Distances) -> Distances:
    def with_remainder(logprobs: Distances) -> Distances:
        remainder = numpy.maximum(1 - numpy.exp(logprobs).sum(-1, keepdims=True), 0) + _REMAINDER_FLOOR
        return numpy.concatenate([logprobs, numpy.log(remainder)], axis=-1)

    return kl_terms(with_remainder(expected), with_remainder(found)).sum(-1)


def brief(value: float) -> float:
    return float(f"{value:.4g}") if math.isfinite(value) else NOT_FINITE


def spell(value: float) -> str:
    return "NaN or Inf" if value >= NOT_FINITE else f"{value:.2g}"


def relative_error(found: "Tensor", exact: "Tensor") -> float:
    return ((found.float() - exact).norm() / exact.norm().clamp(min=1e-12)).item()
