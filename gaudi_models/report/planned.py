"""The words of `--plan`."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from gaudi_models.suite.cases.schedule import Host, Task, nights_for_all, running_times

_WEEK = 7


def plan_lines(tasks: Sequence[Task], host: Host, budget: float, lists_each: bool) -> Iterator[str]:
    """`tasks` are in their running order. `budget` is 0 if there is none."""
    rows: dict[tuple[str, int], list[float]] = defaultdict(list)
    left: list[Task] = []
    total = 0.0
    for task, seconds in zip(tasks, running_times(tasks, host), strict=True):
        if task.case and budget and (left or total + seconds > budget):
            left += [] if task.obstacle else [task]
        elif not task.obstacle:
            total += seconds
            rows[task.gate, task.ranks].append(seconds)
            yield from [f"{task.name}  {spoken(task.seconds)}"] if lists_each else []
    yield f"{'gate':<14}{'cards' if host.cards else 'ranks':>6}{'tests':>8}  time"
    for (gate, ranks), times in sorted(rows.items()):
        yield f"{gate:<14}{ranks:>6}{len(times):>8,}  {spoken(sum(times))}"
    where = f"{host.workers} at a time" + (f" on {host.cards} cards" if host.cards else "")
    yield f"{sum(map(len, rows.values())):,} tests would take about {spoken(total)}, {where}."
    if guessed := sum(not (task.past or task.obstacle) for task in tasks):
        yield f"The times of {guessed:,} tests are guesses, since the history has no run of them."
    for obstacle, count in Counter(task.obstacle for task in tasks if task.obstacle).items():
        yield f"{count:,} cannot run here: {obstacle}."
    if left:
        nights = nights_for_all(tasks, host, budget)
        yield f"The budget leaves out {len(left):,} cases. Every case has its turn within {math.ceil(nights)} nights."
        yield from [f"A week needs a budget of {spoken(budget * nights / _WEEK)}."] if nights > _WEEK else []


def spoken(seconds: float) -> str:
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{seconds:.0f} s" if seconds < 90 else f"{hours} h {minutes} min" if hours else f"{minutes} min"
