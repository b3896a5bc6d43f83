"""Verdicts on timings. Rounds of runs are taken until the verdict is clear, or until there are no more.

Beside a stored threshold, each run is followed by a *probe*: fixed work that runs none of our code. It tells how much
of a slowdown is the machine's. Beside a rival, each run has the rival's as its pair.
"""

from collections.abc import Callable, Iterable, Sequence
from statistics import median
from typing import TypeVar

from gaudi_models.base.distance import brief
from gaudi_models.engines.measures import Timing
from gaudi_models.suite.evidence import MEMORY, SPEED, Evidence
from gaudi_models.suite.results import Outcome, Status
from gaudi_models.suite.store.thresholds import (
    PHASES,
    TOLERANCE,
    CaseThresholds,
    Loss,
    Threshold,
    loss_of,
    phase_in_words,
    threshold_of,
)

NOISY_SPREAD = 0.15
STALE_GAIN = 0.2  # beyond the allowed drop; a threshold that far behind would let a real loss pass
RUNS_PER_ROUND = 5
FEWEST_ROUNDS = 5
_WANTED_SPREAD = 0.01
_MOST_CORRECTION = 0.25  # A machine that is slower still could hide any loss, so it gives no pass.
_SURE_LOSS = TOLERANCE / 2  # Pairs share the machine's mood, so they need less room than a stored threshold does.

Round = Sequence[Timing]
Taken = TypeVar("Taken")


def phases_of(runs: Round) -> list[str]:
    return [phase for phase in PHASES if getattr(runs[0], phase) or phase != PHASES[-1]]


def outrun_phases(stored: CaseThresholds, rounds: Sequence[Round]) -> list[str]:
    """Those whose threshold is stale, since every round was far faster."""

    def outrun(threshold: Threshold, phase: str) -> bool:
        return all(-threshold.drop(_typical(runs, phase)) > STALE_GAIN + threshold.allowed_drop for runs in rounds)

    return [phase for phase in stored.phases if outrun(getattr(stored, phase), phase)]


def record_thresholds(
    fingerprint: str, rounds: Iterable[Round], peak_memory: int = 0
) -> tuple[CaseThresholds, Outcome]:
    taken: list[Round] = []
    for runs in rounds:
        taken.append(runs)
        phases = phases_of(runs)
        found = {phase: threshold_of([_typical(each, phase) for each in taken]) for phase in (*phases, "probe")}
        spread = max(found[phase].spread for phase in phases)
        if len(taken) >= FEWEST_ROUNDS and spread <= _WANTED_SPREAD:
            break
    recorded = CaseThresholds(fingerprint, reason="", peak_memory=peak_memory, **found)
    summary = ", ".join(f"{phase_in_words(each, found[each].seconds)} ±{found[each].spread:.0%}" for each in phases)
    if spread > NOISY_SPREAD:
        return recorded, Outcome(Status.INCONCLUSIVE, f"too noisy to record in {len(taken)} rounds: {summary}")
    return recorded, Outcome(Status.PASS, f"measured {summary}")


def judge_throughput(stored: CaseThresholds, rounds: Iterable[Round]) -> Outcome:
    def verdict(taken: Sequence[Round]) -> Outcome:
        slowness = [_typical(runs, "probe") / stored.probe.seconds for runs in taken]
        machine, slow, unclear, words = loss_of(slowness).middle, {}, [], {}
        for phase in stored.phases:
            threshold: Threshold = getattr(stored, phase)
            ratios, limit = [_typical(runs, phase) / threshold.seconds for runs in taken], threshold.allowed_drop
            # The model may feel all of the machine's slowness, or none of it.
            plain, corrected = loss_of(ratios), loss_of([a / b for a, b in zip(ratios, slowness, strict=True)])
            least = min(plain, corrected, key=lambda each: each.middle)
            words[phase] = _compared(phase, threshold.seconds / (1 - plain.middle), threshold.seconds, least, limit)
            if min(plain.low, corrected.low) > limit:
                slow[phase] = least.added_time / limit
            elif plain.high > limit and (corrected.high > limit or machine > _MOST_CORRECTION):
                unclear.append(phase)
        note = f"; corrected for a machine that is {machine:.0%} slower" if machine > TOLERANCE / 5 else ""
        outcome = _outcome(words, slow, unclear, len(taken), note)
        if outcome.status is Status.PASS and (stale := " and ".join(outrun_phases(stored, taken))):
            return Outcome(Status.PASS, f"stale baseline, since {stale} got far faster: {outcome.summary}")
        return outcome

    return _until_clear(rounds, verdict)


def judge_pairs(rounds: Iterable[tuple[Round, Round]]) -> Outcome:
    """Each round has the candidate's runs, and the rival's that ran beside them."""

    def verdict(taken: Sequence[tuple[Round, Round]]) -> Outcome:
        slow, unclear, words = {}, [], {}
        for phase in phases_of(taken[0][0]):
            pairs = (zip(*each, strict=True) for each in taken)
            loss = loss_of([median(getattr(a, phase) / getattr(b, phase) for a, b in each) for each in pairs])
            ours, theirs = (median(_typical(each[side], phase) for each in taken) for side in (0, 1))
            words[phase] = _compared(phase, ours, theirs, loss, TOLERANCE)
            if loss.high > TOLERANCE and loss.low > _SURE_LOSS:
                slow[phase] = loss.added_time / TOLERANCE
            elif loss.high > TOLERANCE:
                unclear.append(phase)
        return _outcome(words, slow, unclear, len(taken))

    return _until_clear(rounds, verdict)


def with_memory(outcome: Outcome, peak: int, earlier: int) -> Outcome:
    """Adds the verdict on peak memory. Either figure is 0 if it was not measured."""
    if not (peak and earlier):
        return outcome
    growth = peak / earlier - 1
    words = f"peak memory {peak / 2**20:,.1f} MB against {earlier / 2**20:,.1f} ({growth:+.0%}, limit +{TOLERANCE:.0%})"
    if growth <= TOLERANCE:
        return Outcome(outcome.status, f"{outcome.summary}; {words}", evidence=outcome.evidence)
    sizes = {MEMORY: brief(growth / TOLERANCE)} | outcome.evidence.sizes
    findings = {MEMORY: words} | dict.fromkeys(outcome.evidence.symptoms, outcome.summary)
    return Outcome(Status.REGRESSION, words, outcome.summary, Evidence("", list(sizes), sizes, findings=findings))


def slowdown(summary: str, size: float) -> Outcome:
    """`size` is the added time over the allowed share, which has no upper bound as lost speed has."""
    return Outcome(Status.REGRESSION, summary, evidence=Evidence(symptoms=[SPEED], sizes={SPEED: brief(size)}))


def _until_clear(rounds: Iterable[Taken], verdict: Callable[[Sequence[Taken]], Outcome]) -> Outcome:
    taken = []
    for each in rounds:
        taken.append(each)
        if len(taken) >= FEWEST_ROUNDS and (outcome := verdict(taken)).status is not Status.INCONCLUSIVE:
            return outcome
    return verdict(taken)


def _outcome(words: dict[str, str], slow: dict[str, float], unclear: list[str], rounds: int, note: str = "") -> Outcome:
    summary = "; ".join(words[phase] for phase in slow or unclear or words) + note
    if slow:
        return slowdown(f"slower over {rounds} rounds: {summary}", max(slow.values()))
    if unclear:
        return Outcome(Status.INCONCLUSIVE, f"not clear after {rounds} rounds; raise --timing-limit: {summary}")
    return Outcome(Status.PASS, summary)


def _compared(phase: str, seconds: float, earlier: float, loss: Loss, limit: float) -> str:
    speed = f"speed {-loss.middle:+.0%}, from {-loss.high:+.0%} to {-loss.low:+.0%}"
    return f"{phase_in_words(phase, seconds)} against {1000 * earlier:.1f} ms ({speed}; limit -{limit:.0%})"


def _typical(runs: Round, phase: str) -> float:
    return median(getattr(run, phase) for run in runs)
