"""How another baselines folder, or a run's timings, differ from the stored baselines."""

from collections.abc import Callable, Iterator
from statistics import median
from typing import Any

from gaudi_models.devices.software import changed_values
from gaudi_models.engines.measures import drift
from gaudi_models.inputs.measurements import Measurements
from gaudi_models.suite.results import Run
from gaudi_models.suite.store.folder import BaselineStore
from gaudi_models.suite.store.formats import (
    CostBaseline,
    Origin,
    OutputBaseline,
    ScoreBaseline,
    TrainingBaseline,
    VariantBaseline,
)
from gaudi_models.suite.store.known import read_known
from gaudi_models.suite.store.thresholds import PHASES, CaseThresholds, ImportedBaseline, ThroughputBaseline
from gaudi_models.suite.upkeep.listing import thresholds_in_words


def folder_differences(old: BaselineStore, new: BaselineStore) -> Iterator[str]:
    kinds: dict[Any, Callable[[Any, Any], Iterator[str]]] = {
        OutputBaseline: _outputs,
        ScoreBaseline: _scores,
        ThroughputBaseline: _thresholds,
        ImportedBaseline: _imported,
        VariantBaseline: _variants,
        Measurements: _measurements,
        CostBaseline: _costs,
        TrainingBaseline: _curves,
    }
    for kind, describe in kinds.items():
        before, after = old.all(kind), new.all(kind)
        for name in sorted(before.keys() | after.keys()):
            if name not in before or name not in after:
                yield f"{kind.FOLDER}/{name}: only in {(old if name in before else new).folder}"
            elif before[name] != after[name]:
                yield f"{kind.FOLDER}/{name}:"
                yield from (f"  {line}" for line in describe(before[name], after[name]))
    for one, other in ((old, new), (new, old)):
        alone = [each for each in read_known(one.folder) if each not in read_known(other.folder)]
        yield from (f"{each}: only in {one.folder}" for each in alone)


def run_differences(store: BaselineStore, run: Run) -> Iterator[str]:
    for result in run.results:
        if speed := result.evidence.speed:
            machine = store.read(ThroughputBaseline, speed.machine)
            seconds = {phase: median(map(median, speed.seconds[phase])) for phase in PHASES if phase in speed.seconds}
            stored = machine.thresholds_for(result.id, speed.fingerprint) if machine else None
            if stored and not speed.imported:
                stale = "; stale baseline" if speed.stale else ""
                yield f"{result.id}: {_change(stored, seconds)}; {result.status.value}{stale}"
            else:
                yield f"{result.id}: no recorded threshold; {result.status.value}: {result.summary}"


def _change(old: CaseThresholds, seconds: dict[str, float]) -> str:
    pairs = ((phase, getattr(old, phase).seconds, seconds[phase]) for phase in old.phases if phase in seconds)
    return ", ".join(f"{phase} {1000 * a:.1f} → {1000 * b:.1f} ms (speed {a / b - 1:+.0%})" for phase, a, b in pairs)


def _origins(old: Origin, new: Origin) -> list[str]:
    return changed_values(
        *({"fingerprint": each.fingerprint, "method": each.method} | each.software for each in (old, new))
    )


def _outputs(old: OutputBaseline, new: OutputBaseline) -> Iterator[str]:
    yield from _origins(old.origin, new.origin)
    for name in sorted(old.workloads.keys() | new.workloads.keys()):
        before, after = (each.workloads.get(name, []) for each in (old, new))
        if [each.request() for each in before] != [each.request() for each in after]:
            yield f"{name}: other prompts or stop tokens"
        elif before != after:
            pairs = list(zip(*([row for each in side for row in each.rows] for side in (before, after)), strict=True))
            same = [(a, b) for a, b in pairs if a.token_ids == b.token_ids]
            steps = [pair for a, b in same for pair in zip(a.top_logprobs, b.top_logprobs, strict=True)]
            moved = max((abs(a[token] - b[token]) for a, b in steps for token in a.keys() & b.keys()), default=0)
            noise = [
                b.noise[p].mean / a.noise[p].mean
                for a, b in pairs
                for p in a.noise.keys() & b.noise.keys()
                if a.noise[p].mean
            ]
            yield (
                f"{name}: {len(pairs) - len(same)} of {len(pairs)} rows have other tokens; log-probabilities moved "
                f"by up to {moved:.2g}; noise, which sets the limits, is {min(noise, default=1):.2f} to "
                f"{max(noise, default=1):.2f} times what it was"
            )


def _scores(old: ScoreBaseline, new: ScoreBaseline) -> Iterator[str]:
    yield from _origins(old.origin, new.origin)
    for task in sorted(old.tasks.keys() | new.tasks.keys()):
        before, after = ({answer.question: answer for answer in each.tasks.get(task, [])} for each in (old, new))
        if before != after:
            pairs = [(before[question], after[question]) for question in before.keys() & after.keys()]
            yield (
                f"{task}: {len(pairs)} shared questions, of {len(before)} and {len(after)}; "
                f"{sum(a.correct != b.correct for a, b in pairs)} marked otherwise; "
                f"log-likelihoods moved by up to {max((drift(*pair) for pair in pairs), default=0):.2g}"
            )


def _thresholds(old: ThroughputBaseline, new: ThroughputBaseline) -> Iterator[str]:
    for case_id in sorted(old.cases.keys() | new.cases.keys()):
        before, after = old.cases.get(case_id), new.cases.get(case_id)
        if before and after and before != after:
            seconds = {phase: getattr(after, phase).seconds for phase in after.phases}
            yield f"{case_id}: {_change(before, seconds)}" + (f"; accepted: {after.reason}" if after.reason else "")
        elif before != after:
            yield f"{case_id}: " + (f"new, {thresholds_in_words(after)}" if after else "gone")


def _imported(old: ImportedBaseline, new: ImportedBaseline) -> Iterator[str]:
    sides = ({f"{f.test} on {f.card}": f"{f.tokens_per_second:.1f}" for f in each.figures} for each in (old, new))
    yield from changed_values(*sides)


def _variants(old: VariantBaseline, new: VariantBaseline) -> Iterator[str]:
    yield from _outputs(*(OutputBaseline(each.origin, {"requests": each.requests}) for each in (old, new)))
    yield from changed_values(*map(_in_words, (old.fp8_scales, new.fp8_scales)))


def _measurements(old: Measurements, new: Measurements) -> Iterator[str]:
    yield from changed_values(*({"fingerprint": each.fingerprint} | _in_words(each.maxabs) for each in (old, new)))


def _costs(old: CostBaseline, new: CostBaseline) -> Iterator[str]:
    yield from _origins(old.origin, new.origin)
    figures = ({"KL": each.cost.kl, "perplexity": each.cost.perplexities[1]} for each in (old, new))
    yield from changed_values(*map(_in_words, figures))
    yield from _scores(*(ScoreBaseline(new.origin, each.cost.answers) for each in (old, new)))


def _in_words(figures: dict[str, float]) -> dict[str, str]:
    return {name: f"{value:.4g}" for name, value in figures.items()}


def _curves(old: TrainingBaseline, new: TrainingBaseline) -> Iterator[str]:
    yield from _origins(old.origin, new.origin)
    if old.recipe != new.recipe:
        yield "other batches, steps or learning rate"
    elif old.curve != new.curve:
        moved = max(abs(one - other) for one, other in zip(old.curve.losses, new.curve.losses, strict=True))
        yield f"the losses moved by up to {moved:.2g}"
