"""Holding each rank's tensors to the reference's, shard by shard."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import median

import torch
from torch import Tensor

from gaudi_models.base.distance import NOT_FINITE
from gaudi_models.triage.locate.operations import Point, Spread
from gaudi_models.triage.locate.recorder import Values
from gaudi_models.triage.locate.reference import Expected

NOISE_FACTOR = 4.0
# Under FP8 the noisiest token is so noisy that its limit would hide a factor of two, so the median is judged too.
_MEDIAN_FACTOR, _FEWEST_FOR_A_MEDIAN = 3.0, 8
_FLOORS = {"float32": 1e-4, "bfloat16": 2**-7, "float16": 2**-10}


@dataclass(frozen=True)
class Comparison:
    """Of one row on one rank. Errors are relative: a token's distance from the reference's vector, over its length."""

    point: Point
    row: int
    rank: int | None  # None: the sum over the ranks
    errors: dict[int, float]  # by position
    limit: float
    columns: slice  # those of the reference that this rank holds
    misshapen: str = ""

    @property
    def error(self) -> float:
        return max(self.errors.values())

    @property
    def departs(self) -> bool:
        return self.error > self.limit


@dataclass(frozen=True)
class Layout:
    points: dict[Point, Spread]  # in the order of a pass
    dtype: str
    head_dim: int = 0
    sums_are_partial: bool = False  # as in our engine; others may have completed them already
    fp8: bool = False


def compare(ranks: Sequence[dict[int, Values]], expected: dict[int, Expected], layout: Layout) -> list[Comparison]:
    """In the order of a pass. A layer never depends on a later one, so the first to depart is the cause."""
    points = {point for row, each in expected.items() for point in each.exact if point in ranks[0].get(row, {})}
    in_order = filter(points.__contains__, layout.points)
    return [each for point in in_order for each in _compare_point(point, ranks, expected, layout)]


def _compare_point(
    point: Point, ranks: Sequence[dict[int, Values]], expected: dict[int, Expected], layout: Layout
) -> Iterator[Comparison]:
    tokens = [
        (row, position)
        for row, each in expected.items()
        for position in sorted(each.exact.get(point, ()))
        if all(position in rank.get(row, {}).get(point, ()) for rank in ranks)
        and all(position in copy.get(point, ()) for copy in each.noisy)
    ]
    if not tokens:
        return
    found = [torch.stack([rank[row][point][position] for row, position in tokens]) for rank in ranks]
    exact = torch.stack([expected[row].exact[point][position] for row, position in tokens])  # [N, W]
    noisy = torch.stack([torch.stack([copy[point][at] for copy in expected[row].noisy]) for row, at in tokens], 1)
    for rank, part, columns in _parts(found, exact, layout.points[point], layout):
        wanted = exact[:, columns]
        # An unknown tensor may be a single value, which is near 0 at some tokens and would seem far off there.
        least = wanted.norm(dim=-1).median().item() if layout.points[point] is Spread.UNKNOWN else 0.0
        noise, floor = _errors(noisy[..., columns], wanted, least), _FLOORS[layout.dtype]
        limit, usual = max(NOISE_FACTOR * noise.max().item(), floor), max(_MEDIAN_FACTOR * noise.median().item(), floor)
        fits = part.shape == wanted.shape
        errors = _errors(part, wanted, least).tolist() if fits else [NOT_FINITE] * len(tokens)
        if layout.fp8 and len(errors) >= _FEWEST_FOR_A_MEDIAN and median(errors) > usual:
            limit = usual
        misshapen = "" if fits else f"{part.shape[1]} values a token, where the reference has {exact.shape[1]}"
        for row in dict.fromkeys(row for row, _ in tokens):
            mine = {
                position: error for (its_row, position), error in zip(tokens, errors, strict=True) if its_row == row
            }
            yield Comparison(point, row, rank, mine, limit, columns, misshapen)


def _parts(
    found: list[Tensor], exact: Tensor, spread: Spread, layout: Layout
) -> list[tuple[int | None, Tensor, slice]]:
    """Each rank's tensor, with the reference's columns that it stands for."""
    widths, everything = [part.shape[1] for part in found], slice(None)
    whole: list[tuple[int | None, Tensor, slice]] = [(rank, part, everything) for rank, part in enumerate(found)]
    if len(found) == 1 or spread is Spread.WHOLE:
        return whole
    if spread in (Spread.SUMMED, Spread.UNKNOWN):
        total = torch.stack(found).sum(0)
        completed = not layout.sums_are_partial and _errors(found[0], exact).mean() < _errors(total, exact).mean()
        alike = spread is Spread.UNKNOWN and all(torch.equal(part, found[0]) for part in found)
        return whole if completed or alike else [(None, total, everything)]
    if sum(widths) == exact.shape[1]:
        return [(rank, part, slice(sum(widths[:rank]), sum(widths[: rank + 1]))) for rank, part in enumerate(found)]
    if spread is Spread.KV_HEADS and max(widths) <= exact.shape[1]:
        return [(rank, part, _nearest_heads(part, exact, layout.head_dim)) for rank, part in enumerate(found)]
    return whole


def _nearest_heads(part: Tensor, exact: Tensor, head_dim: int) -> slice:
    width = part.shape[1]
    choices = [slice(start, start + width) for start in range(0, exact.shape[1] - width + 1, head_dim)]
    return min(choices, key=lambda columns: _errors(part, exact[:, columns]).median().item())


def _errors(found: Tensor, exact: Tensor, least: float = 0.0) -> Tensor:
    errors = (found - exact).norm(dim=-1) / exact.norm(dim=-1).clamp(min=max(least, 1e-20))
    return errors.nan_to_num(NOT_FINITE, NOT_FINITE).clamp(max=NOT_FINITE)
