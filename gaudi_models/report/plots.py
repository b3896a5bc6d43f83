"""The geometry of the page's plots. The template draws them as SVG, so the page needs no script."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from gaudi_models.base.distance import NOT_FINITE, spell
from gaudi_models.report.figures import Spread
from gaudi_models.suite.evidence import LayerError, ShownRow

_DECADES_BELOW, _DECADES_ABOVE = 3, 6  # the limit; a figure beyond is drawn at the edge
_X_TICKS = 8


class Dot(NamedTuple):
    x: float
    y: float
    bad: bool
    hint: str
    reach: tuple[float, float] | None = None  # of its spread


@dataclass(frozen=True)
class Plot:
    LEFT: ClassVar[int] = 48
    RIGHT: ClassVar[int] = 430
    TOP: ClassVar[int] = 10
    BOTTOM: ClassVar[int] = 130

    title: str
    dots: list[Dot]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    limit: float | None  # its y
    limit_name: str = "limit"


def by_step(row: ShownRow, measure: str) -> Plot:
    hints = [f"step {step}: {spell(error)}" for step, error in enumerate(row.errors, 1)]
    labels = [str(step + 1) for step in range(len(row.errors))]
    return _logarithmic(f"{measure} by step", row.errors, row.limit, labels, hints)


def by_layer(layers: Sequence[LayerError]) -> Plot:
    shares = [NOT_FINITE if each.error >= NOT_FINITE else each.error / each.limit for each in layers]
    hints = [f"layer {each.layer}, {each.operation}: {spell(each.error)}, limit {each.limit:.2g}" for each in layers]
    title = "error by layer: its worst operation, in multiples of its limit"
    return _logarithmic(title, shares, 1.0, [str(each.layer) for each in layers], hints)


def history(runs: Sequence[tuple[str, Spread, bool]], threshold: float | None) -> Plot:
    """Each run's start, its tokens per second, and whether it failed."""
    values = [value for _, spread, _ in runs for value in spread] + ([threshold] if threshold else [])
    low, high = 0.95 * min(values), 1.05 * max(values)
    x, y = _columns(len(runs)), _heights(low, high)
    dots = [
        Dot(x(index), y(spread.middle), failed, f"{started}: {spread.text()}", (y(spread.low), y(spread.high)))
        for index, (started, spread, failed) in enumerate(runs)
    ]
    y_ticks = [(y(value), f"{value:.4g}") for value in (float(f"{each:.3g}") for each in (min(values), max(values)))]
    x_ticks = _x_ticks([started[5:10] for started, _, _ in runs])
    return Plot("decode tokens/s by run", dots, x_ticks, y_ticks, y(threshold) if threshold else None, "recorded")


def _logarithmic(title: str, values: Sequence[float], limit: float, labels: list[str], hints: list[str]) -> Plot:
    centre = math.log10(limit)
    powers = [
        min(max(math.log10(value or 1e-300), centre - _DECADES_BELOW), centre + _DECADES_ABOVE) for value in values
    ]
    low, high = math.floor(min(*powers, centre - 0.1)), math.ceil(max(*powers, centre + 0.1))
    x, y = _columns(len(values)), _heights(low, high)
    dots = [Dot(x(index), y(power), values[index] > limit, hints[index]) for index, power in enumerate(powers)]
    y_ticks = [(y(power), f"{10.0**power:g}") for power in range(low, high + 1, math.ceil((high - low) / 5))]
    return Plot(title, dots, _x_ticks(labels), y_ticks, y(centre))


def _x_ticks(labels: Sequence[str]) -> list[tuple[float, str]]:
    x = _columns(len(labels))
    return [(x(index), labels[index]) for index in range(0, len(labels), math.ceil(len(labels) / _X_TICKS))]


def _columns(count: int) -> Callable[[int], float]:
    return lambda index: round(Plot.LEFT + (index + 0.5) / count * (Plot.RIGHT - Plot.LEFT), 1)


def _heights(low: float, high: float) -> Callable[[float], float]:
    return lambda value: round(Plot.BOTTOM - (value - low) / (high - low) * (Plot.BOTTOM - Plot.TOP), 1)
