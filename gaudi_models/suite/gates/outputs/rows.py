"""Gate 1: the distribution at every step of every row, against the fp32 reference.

Limits are multiples of what the precision costs transformers on the same checkpoint and prompts. They never
come from the engine under test.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy

from gaudi_models.base.distance import Distances, distances, measure_name
from gaudi_models.engines.protocol import ObservedRow
from gaudi_models.suite.evidence import CHOICE, ENDING, NUMBERS
from gaudi_models.suite.gates.outputs.choices import cost_of_choosing, cost_of_omitting
from gaudi_models.suite.reference.limits import Limits, beyond_flips
from gaudi_models.suite.store.formats import ReferenceRow

# Wrong numbers bring wrong choices with them. Only a choice that costs this many times more is a second fault.
_CONSEQUENCE_FACTOR = 4.0


@dataclass(frozen=True)
class Finding:
    step: int  # the first bad one, counted from 0
    reason: str
    symptom: str
    size: float | None = None  # the row's worst figure as a share of its limit, if the fault has one


@dataclass(frozen=True)
class RowVerdict:
    findings: list[Finding]
    share_of_limit: float  # the largest figure, as a share of its limit
    measure: str
    errors: list[float]  # by step
    step_limit: float
    mean_limit: float
    raw_errors: list[float]  # by step, with no allowance for experts

    @property
    def finding(self) -> Finding | None:
        """The earliest one stands for the row."""
        return min(self.findings, key=lambda finding: finding.step, default=None)

    def with_findings(self, *others: Finding | None) -> "RowVerdict":
        return replace(self, findings=[*self.findings, *filter(None, others)])


@dataclass(frozen=True)
class Listing:
    """The tokens that a free-running engine listed at one step."""

    expected: dict[int, float]  # the reference's log-probability of each
    floor: float  # No token that the engine left out is likelier than this, by its own account.


def judge_row(
    reference: ReferenceRow,
    observed: ObservedRow,
    limits: Limits,
    precision: str,
    greedy: bool,
    listings: Sequence[Listing] = (),
) -> RowVerdict:
    """Without `listings`, the observed figures are those of the reference's own most likely tokens."""
    steps = min(len(observed.logprobs), len(reference.token_ids))
    tops, measure = reference.top_logprobs[:steps], measure_name(precision)

    def beyond(figures: Sequence[float]) -> Distances:
        return beyond_flips(figures, reference.noise[precision], precision)

    if listings:
        pairs = zip((each.expected for each in listings), observed.logprobs, strict=False)
        raw = [float(distances(list(want.values()), got, precision)) if want else 0.0 for want, got in pairs]
    else:
        raw = distances([list(top.values()) for top in tops], observed.logprobs[:steps], precision).tolist()
    errors = beyond(raw)
    findings = list(_over(errors, limits, measure, NUMBERS))
    share, explained = limits.share_of(errors), _CONSEQUENCE_FACTOR * errors.max() if findings else 0.0
    if greedy:
        findings += _not_its_own_best(observed, steps)
        costs = [cost_of_choosing(top, token, precision) for top, token in zip(tops, observed.chosen, strict=False)]
        findings += [
            replace(each, reason=f"chose token {observed.chosen[each.step]}, and {_best(tops, each)}: {each.reason}")
            for each in _over(beyond(costs), limits, measure, CHOICE, explained)
        ]
    if listings:
        pairs_of_lists = zip(tops, listings, strict=True)
        costs = [cost_of_omitting(top, each.expected, each.floor, precision) for top, each in pairs_of_lists]
        findings += [
            replace(each, reason=f"its list of likeliest tokens lacks some of the reference's: {each.reason}")
            for each in _over(beyond(costs), limits, measure, CHOICE, explained)
        ]
    findings += _wrong_ending(reference, observed)
    return RowVerdict(findings, share, measure, errors.tolist(), limits.step, limits.mean, raw)


def _over(errors: Distances, limits: Limits, measure: str, symptom: str, explained: float = 0.0) -> Iterator[Finding]:
    """Yields a finding if a step or the mean is over its limit, and over what another finding has `explained`."""
    if explained and errors.max() <= explained:
        return
    if (over := numpy.flatnonzero(errors > limits.step)).size:
        reason = f"{measure} {errors[over[0]]:.2g} is over the limit of {limits.step:.2g}"
        yield Finding(int(over[0]), reason, symptom, limits.share_of(errors))
    elif errors.mean() > limits.mean:
        reason = f"the row's mean {measure} {errors.mean():.2g} is over the limit of {limits.mean:.2g}"
        yield Finding(int(numpy.argmax(errors > limits.mean)), reason, symptom, limits.share_of(errors))


def _best(tops: Sequence[dict[int, float]], finding: Finding) -> str:
    return f"the reference chose {next(iter(tops[finding.step]))}"


def _not_its_own_best(observed: ObservedRow, steps: int) -> list[Finding]:
    for step, token in enumerate(observed.chosen[:steps]):
        if observed.chosen_logprobs[step] < max(observed.logprobs[step], default=-math.inf):
            return [Finding(step, f"greedy chose token {token}, which is not the engine's most likely", CHOICE)]
    return []


def _wrong_ending(reference: ReferenceRow, observed: ObservedRow) -> list[Finding]:
    found, wanted = observed.token_ids, reference.token_ids
    if (found, observed.finish_reason) == (wanted, reference.finish_reason):
        return []
    shared = min(len(found), len(wanted))
    cut_short = len(found) < len(wanted) and observed.finish_reason == "stop"  # its last token is then the stop token
    if (step := next((step for step in range(shared - cut_short) if found[step] != wanted[step]), None)) is not None:
        return [Finding(step, f"was given token {wanted[step]}, and returned {found[step]}", ENDING)]
    reason = (
        f"ended after {len(found)} tokens ({observed.finish_reason}), "
        f"and the reference after {len(wanted)} ({reference.finish_reason})"
    )
    return [Finding(shared, reason, ENDING)]
