"""How long tests take, and in what order a run with a time budget takes them."""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import median
from typing import Any

from gaudi_models.suite.cases.case import AXES, Case

# Guesses for a case that this host has never run: seconds by tier, and factors. They come from the emulated card.
_SECONDS = {"tiny": 1.5, "small": 30.0}
_LARGE_SECONDS, _OTHER_TEST_SECONDS, _RANK_START_SECONDS = 120.0, 0.5, 8.0
_OF_GATES = {"lm-eval": 8.0, "cost": 10.0, "throughput": 3.0, "training": 2.0}
_OF_WORKLOADS = {"edges": 4.0, "fresh_edges": 25.0, "far_edges": 25.0, "tiled": 6.0, "32k": 60.0, "chat": 3.0}
_OF_A_NEW_REFERENCE = 4.0  # one that is computed on the spot
_OF_FAST_PATHS = {"compile": 8.0, "graphs": 1.5, "decode_graphs": 1.5}

_CORE_SHARE = 1 / 3  # of each night, for the cases that cover the most. The rest goes round.
_VALUE_WEIGHT = 50  # A value that no case has had yet is worth this many pairs.
_TRANCHES = 3  # in one budget


@dataclass(frozen=True)
class Past:
    """The last time that this host gave a test a verdict, or failed to."""

    started: str
    seconds: float
    failed: bool


@dataclass(frozen=True)
class Host:
    workers: int
    cards: int  # 0: the ranks share the host's cores

    def seconds_of(self, seconds: float, ranks: int) -> float:
        """Returns the whole host's time, which others share if they run beside it."""
        return seconds * max(1 / self.workers, ranks / self.cards if self.cards else 0)

    def slowness(self, ranks: int) -> float:
        return 1 if self.cards else ranks


@dataclass(frozen=True)
class Task:
    name: str  # pytest's id
    gate: str
    case: Case | None = None
    past: Past | None = None
    obstacle: str = ""  # why this host cannot run it
    seconds: float = 0.0

    @property
    def ranks(self) -> int:
        return self.case.world_size if self.case else 1


def estimated(tasks: Sequence[Task], host: Host) -> list[Task]:
    """A task takes as long as it last took. The guesses for the others are scaled to this host."""
    guesses = [_guess(task, host) for task in tasks]
    runnable = (
        (task.past, guess) for task, guess in zip(tasks, guesses, strict=True) if task.case and not task.obstacle
    )
    scale = median([past.seconds / guess for past, guess in runnable if past and past.seconds] or [1])
    return [
        replace(task, seconds=0 if task.obstacle else task.past.seconds if task.past else scale * guess)
        for task, guess in zip(tasks, guesses, strict=True)
    ]


def running_times(tasks: Iterable[Task], host: Host) -> Iterator[float]:
    """Yields the host's seconds for each task, in this order. Each worker starts ranks whenever their kind changes."""
    pool = None
    for task in tasks:
        seconds = host.seconds_of(task.seconds, task.ranks)
        if task.case and not task.obstacle and pool != (pool := _pool(task)):
            seconds += _RANK_START_SECONDS * host.slowness(task.ranks)
        yield seconds


def by_priority(tasks: Sequence[Task], host: Host, budget: float) -> list[Task]:
    """Returns every task. The budget ends the run somewhere along them, since estimates may be far off.

    After the tests that are no cases come the last failures, the core, and then whatever has waited longest.
    """
    first = [task for task in tasks if not task.case or task.obstacle]
    cases = [task for task in tasks if task.case and not task.obstacle]
    failed = [task for task in cases if task.past and task.past.failed]
    coverage = _Coverage(cases, host)
    core = _within(coverage.order(cases, after=failed), host, _CORE_SHARE * budget)
    taken, by_night = {task.name for task in (*failed, *core)}, defaultdict(list)
    for task in (task for task in cases if task.name not in taken):
        by_night[task.past.started if task.past else ""].append(task)
    rest = itertools.chain(*(coverage.order(by_night[night], after=core) for night in sorted(by_night)))
    return [*first, *failed, *_in_tranches([*core, *rest], tasks, host, budget)]


def nights_for_all(tasks: Sequence[Task], host: Host, budget: float) -> float:
    return sum(host.seconds_of(task.seconds, task.ranks) for task in tasks) / ((1 - _CORE_SHARE) * budget)


def _guess(task: Task, host: Host) -> float:
    if not (case := task.case):
        return _OTHER_TEST_SECONDS
    factor = _OF_GATES.get(task.gate, 1) * _OF_WORKLOADS.get(case.workload, 1) * host.slowness(case.world_size)
    if case.spec.is_unstored or case.spec.is_gptq or case.fp8 or case.adapter:
        factor *= _OF_A_NEW_REFERENCE
    seconds = _SECONDS.get(case.spec.tier, _LARGE_SECONDS) * factor
    return seconds * _OF_FAST_PATHS.get(case.fast_path, 1) ** (1 if case.spec.tier == "tiny" else 0.5)


def _pool(task: Task) -> tuple[Any, ...]:
    assert task.case
    return task.case.hpu_mode, task.ranks


def _within(tasks: Iterable[Task], host: Host, seconds: float) -> list[Task]:
    taken: list[Task] = []
    for task in tasks:
        if (seconds := seconds - host.seconds_of(task.seconds, task.ranks)) < 0 and taken:
            break
        taken.append(task)
    return taken


def _in_tranches(tasks: list[Task], usual: Sequence[Task], host: Host, budget: float) -> Iterator[Task]:
    """Within a tranche the tasks keep their usual order, so that ranks and weights serve many in a row."""
    place = {task.name: index for index, task in enumerate(usual)}
    while tasks:
        tranche = _within(tasks, host, budget / _TRANCHES)
        yield from sorted(tranche, key=lambda task: (_pool(task)[::-1], place[task.name]))
        tasks = tasks[len(tranche) :]


class _Coverage:
    """Each case holds values, such as its checkpoint and its cache mode, and pairs of them. Each is one bit."""

    def __init__(self, tasks: Sequence[Task], host: Host) -> None:
        def values(task: Task) -> list[Any]:
            assert task.case
            return [
                task.gate,
                task.case.spec.name,
                task.case.size,
                *((axis, getattr(task.case, axis)) for axis in varied),
            ]

        varied = [axis for axis in AXES if len({getattr(task.case, axis) for task in tasks}) > 1]
        self._host, self._values, self._pairs = host, _bits(tasks, values, 1), _bits(tasks, values, 2)

    def order(self, tasks: Sequence[Task], after: Sequence[Task]) -> Iterator[Task]:
        """Greedily, by what each adds for its time. When nothing is left to add, it starts afresh."""
        seen = [0, 0]

        def see(task: Task) -> None:
            seen[:] = seen[0] | self._values[task.name], seen[1] | self._pairs[task.name]

        def entry(index: int) -> tuple[float, str, int]:
            task = tasks[index]
            values, pairs = self._values[task.name] & ~seen[0], self._pairs[task.name] & ~seen[1]
            seconds = max(self._host.seconds_of(task.seconds, task.ranks), 0.01)
            return (
                -(_VALUE_WEIGHT * values.bit_count() + pairs.bit_count()) / seconds,
                task.past.started if task.past else "",
                index,
            )

        for task in after:
            see(task)
        skipped = {task.name for task in after}
        heap = sorted(entry(index) for index, task in enumerate(tasks) if task.name not in skipped)
        while heap:
            # A gain only ever falls, so an entry that is still right is the best.
            if (now := entry(heap[0][2])) != heap[0]:
                heapq.heapreplace(heap, now)
            elif now[0]:
                see(tasks[heapq.heappop(heap)[2]])
                yield tasks[now[2]]
            else:
                seen[:] = 0, 0
                heap = sorted(entry(each[2]) for each in heap)


def _bits(tasks: Sequence[Task], values: Callable[[Task], list[Any]], strength: int) -> Mapping[str, int]:
    bits: dict[Any, int] = defaultdict(lambda: 1 << len(bits))
    return {task.name: sum(map(bits.__getitem__, itertools.combinations(values(task), strength))) for task in tasks}
