"""What a baselines folder holds, in words."""

from collections.abc import Iterator

from gaudi_models.inputs.measurements import Measurements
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
from gaudi_models.suite.store.thresholds import CaseThresholds, ImportedBaseline, ThroughputBaseline


def list_baselines(store: BaselineStore) -> Iterator[str]:
    for name, outputs in store.all(OutputBaseline).items():
        yield f"outputs/{name}: {', '.join(outputs.workloads)}; {_origin(outputs.origin)}"
    for name, scores in store.all(ScoreBaseline).items():
        tasks = ", ".join(f"{task} {len(answers)}" for task, answers in scores.tasks.items())
        yield f"lm_eval/{name}: {tasks}; {_origin(scores.origin)}"
    for name, variant in store.all(VariantBaseline).items():
        yield f"variants/{name}: {_origin(variant.origin)}"
    for name, measured in store.all(Measurements).items():
        yield f"fp8_measurements/{name}: {len(measured.maxabs)} activations; {measured.checkpoint}"
    for name, stored in store.all(CostBaseline).items():
        figures = f"KL {stored.cost.kl:.3g}, perplexity {stored.cost.perplexity_increase:+.1f}%"
        yield f"cost/{name}: {figures}; {_origin(stored.origin)}"
    for name, training in store.all(TrainingBaseline).items():
        losses = training.curve.losses
        figures = f"loss {losses[0]:.3f} to {losses[-1]:.3f} in {len(losses)} steps"
        yield f"training/{name}: {figures}; {_origin(training.origin)}"
    for name, thresholds in store.all(ThroughputBaseline).items():
        yield f"throughput/{name}: {thresholds.device}; {_versions(thresholds.software)}"
        yield from (f"  {case_id}: {thresholds_in_words(each)}" for case_id, each in thresholds.cases.items())
    for name, imported in store.all(ImportedBaseline).items():
        yield f"imported/{name}: imported from {imported.imported_from}, and not measured here"
        for each in imported.figures:
            workload = f"{each.card}, tp{each.world_size}, {each.fast_path}, batch {each.batch_size}"
            yield f"  {each.model} ({workload}): {each.tokens_per_second:.1f} tokens/s, imported"
    yield from map(str, read_known(store.folder))


def thresholds_in_words(thresholds: CaseThresholds) -> str:
    phases = ((phase, getattr(thresholds, phase)) for phase in thresholds.phases)
    times = ", ".join(f"{phase} {1000 * each.seconds:.1f} ms ±{each.spread:.0%}" for phase, each in phases)
    times += f", peak memory {thresholds.peak_memory / 2**20:,.1f} MB" if thresholds.peak_memory else ""
    return times + (f"; accepted: {thresholds.reason}" if thresholds.reason else "")


def _origin(origin: Origin) -> str:
    return f"{origin.checkpoint}; {_versions(origin.software)}"


def _versions(software: dict[str, str]) -> str:
    return ", ".join(f"{name} {version}" for name, version in software.items())
