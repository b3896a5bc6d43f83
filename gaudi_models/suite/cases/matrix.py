"""The matrix, and the covers that stand in for it where running all of it costs too much."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from gaudi_models.base.options import OF_A_SERVER
from gaudi_models.suite.cases.case import AXES, Case
from gaudi_models.suite.cases.workloads import WARM_UP
from gaudi_models.suite.samples.specs import ModelSpec

_MAIN_AXES = ("attention", "reuse_cache", "bucketing", "world_size", "dtype")


def cells(specs: Iterable[ModelSpec], world_sizes: Sequence[int]) -> list[Case]:
    chosen: dict[str, Sequence[Any]] = {"world_size": world_sizes, "dtype": ("float32", "bfloat16")}
    values = [chosen.get(axis) or list(AXES[axis]) for axis in _MAIN_AXES]
    every = (Case(*combination) for combination in itertools.product(specs, *values))
    return [case for case in every if case.valid]


def vary(cases: Iterable[Case], **axes: Sequence[Any]) -> list[Case]:
    """Each case with each combination of these values that is valid."""
    combinations = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    every = (Case(**vars(case) | combination) for case in cases for combination in combinations)
    return [case for case in every if case.valid]


def cover(cases: Sequence[Case], strength: int = 2) -> list[Case]:
    """A few of `cases` that still hold every pair of axis values (strength 1: every value) among them.

    Greedy and deterministic, so that a cover changes only when its cases do.
    """
    varied = [axis for axis in AXES if len({getattr(case, axis) for case in cases}) > 1]
    bits: dict[Any, int] = defaultdict(lambda: 1 << len(bits))  # one for each combination

    def combinations(case: Case) -> int:
        values = [case.spec.name, *((axis, getattr(case, axis)) for axis in varied)]
        return sum(map(bits.__getitem__, itertools.combinations(values, min(strength, len(values)))))

    holds = list(map(combinations, cases))
    missing, chosen = (1 << len(bits)) - 1, []
    while missing:
        gains = [(held & missing).bit_count() for held in holds]
        chosen.append(best := gains.index(max(gains)))
        missing &= ~holds[best]
    return [cases[index] for index in chosen]


def one_each(specs: Sequence[ModelSpec], world_size: int, turn: int = 0) -> list[Case]:
    """One cell for each model. Five in a row hold every attention path, cache mode and dtype."""
    cache_modes = [(True, "internal"), (False, "external"), (True, "none"), (False, "internal"), (False, "none")]
    paths, dtypes = list(AXES["attention"]), ["bfloat16", "float32"]
    return [
        Case(spec, paths[index % 3], *cache_modes[index % 5], world_size, dtypes[index % 2])
        for index, spec in enumerate(specs, turn)
    ]


def in_running_order(cases: Iterable[Case]) -> list[Case]:
    """Each pool starts once, and loads a checkpoint once for each dtype and adapter. FP8 is loaded for each case."""

    def place(case: Case) -> tuple[Any, ...]:
        server = [getattr(case, name) for name in OF_A_SERVER]
        server.append(case.workload != WARM_UP)  # Other traffic would compile what warm-up has left out.
        return case.hpu_mode, case.world_size, case.spec.name, case.dtype, case.fp8, case.adapter, server, case.id

    return sorted(set(cases), key=place)
