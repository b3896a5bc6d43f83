"""The cases of searches, adapters, embeddings, a split batch, training and CLIPSeg."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from gaudi_models.suite.case import AXES, SEEDED_ADAPTERS, Case
from gaudi_models.suite.matrix import cover, one_each, vary
from gaudi_models.suite.subjects import SEGMENTERS, TINY, Subject
from gaudi_models.suite.target import Target
from gaudi_models.suite.workloads import FINETUNE, SEARCHES

_FEATURES: tuple[dict[str, Any], ...] = (
    *({"workload": name} for name in SEARCHES),
    *({"adapter": kind} for kind in SEEDED_ADAPTERS),
    {"input_embeds": True},
    {"batch_split": True},
)
_DTYPES = ("float32", "bfloat16")
_TINY = list(TINY.values())


def generation(world_size: int, thorough: bool) -> list[Case]:
    """Thorough: each feature on each family, and so in each cache mode. If not, the families take turns."""
    rounds = (
        [replace(case, **feature) for case in one_each(_TINY, world_size, turn + world_size)]
        for turn, feature in enumerate(_FEATURES)
    )
    by_feature = [
        cases if thorough else [cases[(2 * turn + world_size) % len(cases)]] for turn, cases in enumerate(rounds)
    ]
    # Only in fp32 are a search's choices held to the reference's.
    return [
        replace(case, dtype="float32") if case.workload in SEARCHES and index % 3 < 2 else case
        for cases in by_feature
        for index, case in enumerate(cases)
    ]


def beams_in_each_cache_mode() -> list[Case]:
    return [replace(case, workload="beams", dtype="float32") for case in one_each(_TINY[:5], 1)]


def on_fast_paths() -> list[Case]:
    """For a Gaudi, real or emulated, where a shape that changes would be compiled anew."""
    cases = zip(_TINY, _FEATURES, strict=False)
    return [Case(subject, fast_path="graphs", **feature) for subject, feature in cases]


def training(subjects: Sequence[Subject], world_sizes: Sequence[int], target: Target, thorough: bool) -> list[Case]:
    """Thorough: every pair of values. If not, every value, and every family on one rank."""
    base = [Case(subject, reuse_cache=False, bucketing="none") for subject in subjects]
    ways = {"training": list(filter(None, AXES["training"])), "world_size": world_sizes}
    every = vary(base, **ways, attention=list(AXES["attention"]), dtype=_DTYPES, checkpointing=[False, True])
    every = target.in_each_mode(every)
    alone = [case for case in every if case.training == "plain"]
    if target.on_gaudi:
        alone = vary(alone, recompute=[False, True], fused_ops=[True, False])
    cases = [*cover(alone, 1 + thorough), *cover([case for case in every if case.training != "plain"], 1 + thorough)]
    return cases + cover(vary(every if thorough else alone[: len(alone) // len(subjects)], workload=[FINETUNE]), 1)


def segmentation(tier: str, target: Target, compiles: bool) -> list[Case]:
    paths = ["", *(["graphs", "compile"] if compiles else [])]
    cases = [Case(SEGMENTERS[tier], dtype="float32"), *vary([Case(SEGMENTERS[tier])], fast_path=paths)]
    return target.in_each_mode(cases)
