"""Gate 1: the distribution at every step of every row, against the fp32 reference.

Limits are multiples of what the precision costs transformers on the same checkpoint and prompts. They never
come from the engine under test.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy

from gaudi_models.engines.protocol import ObservedRow
from gaudi_models.suite.baseline import ReferenceRow
from gaudi_models.suite.distance import beyond_routing, distances, measure_name
from gaudi_models.suite.evidence import CHOICE, ENDING, NUMBERS

MEAN_FACTOR = 2.5
STEP_FACTOR = 4.0
# fp32's noise is one CPU library against itself, and other devices sum in other orders.
FP32_FACTOR = 8.0
FP32_FLOOR = 2e-4
ROUTING_FACTOR = 2.0


@dataclass(frozen=True)
class Finding:
    step: int  # the first bad one, counted from 0
    reason: str
    symptom: str


@dataclass(frozen=True)
class RowVerdict:
    finding: Finding | None
    load: float  # the largest figure, as a share of its limit
    measure: str
    errors: list[float]  # by step
    step_limit: float

    def with_finding(self, other: Finding | None) -> "RowVerdict":
        return replace(self, finding=_earliest([self.finding, other]))


@dataclass(frozen=True)
class Limits:
    mean: float
    step: float


def limits_for(row: ReferenceRow, workload: Sequence[ReferenceRow], precision: str) -> Limits:
    """A row's own noise, but no less than the workload's: a few dozen steps may happen to be quiet."""
    noises = [each.noise[precision] for each in workload]
    mean = max(row.noise[precision].mean, float(numpy.mean([noise.mean for noise in noises])))
    worst = max(noise.worst for noise in noises)
    if precision == "float32":
        return Limits(max(FP32_FACTOR * mean, FP32_FLOOR), max(FP32_FACTOR * worst, 2 * FP32_FLOOR))
    # One unlucky step weighs more in the mean of a short row.
    return Limits(MEAN_FACTOR * mean + worst / len(row.token_ids), STEP_FACTOR * worst)


def judge_row(
    reference: ReferenceRow,
    observed: ObservedRow,
    limits: Limits,
    precision: str,
    greedy: bool,
    expected: list[list[float]] | None = None,
) -> RowVerdict:
    """`expected` has the reference's figures for the observed tokens, if those are not its own most likely."""
    steps = min(len(observed.logprobs), len(reference.token_ids))
    expected = expected or [list(step.values()) for step in reference.top_logprobs[:steps]]
    routing = ROUTING_FACTOR * numpy.array((reference.noise[precision].routing or [0.0] * steps)[:steps])
    errors = beyond_routing(distances(expected, observed.logprobs[:steps], precision), routing, precision)
    measure, mean = measure_name(precision), float(errors.mean())

    findings = []
    if (over := numpy.flatnonzero(errors > limits.step)).size:
        step = int(over[0])
        reason = f"{measure} {errors[step]:.2g} is over the limit of {limits.step:.2g}"
        findings.append(Finding(step, reason, NUMBERS))
    elif mean > limits.mean:
        step = int(numpy.argmax(errors > limits.mean))
        reason = f"the row's mean {measure} {mean:.2g} is over the limit of {limits.mean:.2g}"
        findings.append(Finding(step, reason, NUMBERS))
    if greedy:
        slack = 2 * (limits.step + routing) if precision == "float32" else numpy.full(steps, numpy.inf)
        findings += _wrong_choices(reference, observed, slack.tolist())
    findings += _wrong_ending(reference, observed)
    load = max(mean / limits.mean, float(errors.max()) / limits.step)
    return RowVerdict(_earliest(findings), load, measure, errors.tolist(), limits.step)


def _earliest(findings: Sequence[Finding | None]) -> Finding | None:
    return min(filter(None, findings), key=lambda finding: finding.step, default=None)


def _wrong_choices(reference: ReferenceRow, observed: ObservedRow, slack: list[float]) -> list[Finding]:
    """Greedy takes the engine's own best token. In fp32 that is the reference's, unless two are within `slack`."""
    findings = []
    for step, (top, allowed) in enumerate(zip(reference.top_logprobs, slack, strict=False)):
        token, best = observed.chosen[step], next(iter(top))
        if observed.chosen_logprobs[step] < max(observed.logprobs[step]):
            findings.append(Finding(step, f"greedy chose token {token}, which is not the engine's most likely", CHOICE))
        elif top[best] - top.get(token, min(top.values())) > allowed:
            findings.append(Finding(step, f"chose token {token}, and the reference chose {best}", CHOICE))
    return findings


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
