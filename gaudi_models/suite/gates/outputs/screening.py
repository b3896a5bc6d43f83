"""Sparing most rows the reruns that measure their noise.

A sample of the rows sets the limits. A row that passes those needs nothing more, since its own noise could only widen
them. A row that does not is measured too, before it is called wrong.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean

from gaudi_models.suite.reference.limits import Noises
from gaudi_models.suite.reference.rows import ReferenceModel, Row, cheapest, usual_shifts
from gaudi_models.suite.store.formats import Noise, ReferenceRow

_SAMPLED_STEPS, _SAMPLED_TOKENS = 128, 256  # The sample ends at either.
_LEAD = 32
_FIRST_SUSPECTS = 4

# Given a row's index, its reference and the noise, it returns whether the row's figures are within their limits.
Passes = Callable[[int, ReferenceRow, Noises], bool]


def screened(
    rows: Sequence[Row], precision: str, reference_model: ReferenceModel, passes: Passes
) -> tuple[list[ReferenceRow | None], Noises]:
    """Returns each row's reference. Once one row is known to be wrong, other suspects get None."""
    shifts, sample = {precision: usual_shifts(precision)}, _sample(rows)
    reference_model.measure(sample, shifts, directed=False, only_scored=[row for row in rows if row not in sample])
    found = [row.finish("", "") for row in rows]
    measured, portion = {index for index, row in enumerate(rows) if row in sample}, _FIRST_SUSPECTS
    while True:
        own = [found[index] for index in measured]
        noises = Noises(own, precision)
        references = [each if index in measured else _lent(each, own, precision) for index, each in enumerate(found)]
        wrong = {index for index, each in enumerate(references) if not passes(index, each, noises)}
        suspects = sorted(wrong - measured, key=lambda index: rows[index].length)
        if wrong & measured or not suspects:
            return [None if index in suspects else each for index, each in enumerate(references)], noises
        again = {index: Row(rows[index].prompt, rows[index].tokens) for index in suspects[:portion]}
        reference_model.measure(list(again.values()), shifts, directed=False)
        for index, row in again.items():
            found[index], rows[index].worst_error = row.finish("", ""), row.worst_error
        measured, portion = measured | again.keys(), 2 * portion


def _sample(rows: Sequence[Row]) -> list[Row]:
    """If it has few steps, its prompts' last ones are further samples of the noise."""
    sample: list[Row] = []
    for row in cheapest(rows, _SAMPLED_STEPS) or [min(rows, key=lambda row: row.length)]:
        if sum(each.length for each in sample) < _SAMPLED_TOKENS:
            sample.append(row)
    for row in sample if sum(len(each.tokens) for each in sample) < _SAMPLED_STEPS // 2 else ():
        row.lead = min(_LEAD, len(row.prompt) - 1)
    return sample


def _lent(row: ReferenceRow, measured: Sequence[ReferenceRow], precision: str) -> ReferenceRow:
    noises = [each.noise[precision] for each in measured]
    routing = [0.0] * len(row.token_ids) if noises[0].routing else []
    noise = Noise(fmean(each.mean for each in noises), max(each.worst for each in noises), routing)
    return replace(row, noise={precision: noise})
