"""Slow drift: a loss of speed that no one night shows, or that accepted thresholds have followed."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from statistics import median

from gaudi_models.suite.evidence import Speed
from gaudi_models.suite.results import Result, Run
from gaudi_models.suite.store.thresholds import PHASES

_FEWEST_RUNS = 7
_CHANCE = 0.005  # that steady timings rise as evenly
_LEAST_LOSS = 0.03


def with_drift(run: Run, earlier: Iterable[Run]) -> Run:
    """`earlier` is newest first, and is read only if the run timed something."""
    if not any(result.evidence.speed for result in run.results):
        return run
    timed = [each for other in earlier for each in other.results if each.evidence.speed][::-1]

    def marked(result: Result) -> Result:
        if not (speed := result.evidence.speed):
            return result
        before = (each.evidence.speed for each in timed if each.key == result.key)
        series = [each for each in (*before, speed) if each and _setting(each) == _setting(speed)]
        return replace(
            result, evidence=replace(result.evidence, speed=replace(speed, drift="; ".join(_drifts(series))))
        )

    return replace(run, results=list(map(marked, run.results)))


def _setting(speed: Speed) -> tuple[object, ...]:
    return speed.machine, speed.fingerprint, speed.batch_size, speed.imported, list(speed.seconds)


def _drifts(series: Sequence[Speed]) -> Iterator[str]:
    if len(series) < _FEWEST_RUNS or "probe" not in series[-1].seconds:
        return

    def typical(phase: str) -> list[float]:
        return [median(map(median, speed.seconds[phase])) for speed in series]

    for phase in (phase for phase in PHASES if phase in series[-1].seconds):
        # The loss must show with the probe and without it, since the machine may have drifted.
        corrected = [own / probe for own, probe in zip(typical(phase), typical("probe"), strict=True)]
        if (loss := min(_loss(typical(phase)), _loss(corrected))) > _LEAST_LOSS:
            yield f"{phase} has lost {loss:.0%} of its speed over {len(series)} runs"


def _loss(seconds: Sequence[float]) -> float:
    """From the first run to the last, along Theil and Sen's line. It is 0 unless Kendall's test sees a rise."""
    from scipy.stats import kendalltau, theilslopes

    if len(set(seconds)) == 1 or kendalltau(range(len(seconds)), seconds, alternative="greater").pvalue > _CHANCE:
        return 0.0
    line = theilslopes(seconds)
    return 1 - line.intercept / (line.intercept + line.slope * (len(seconds) - 1))
