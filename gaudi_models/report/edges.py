"""Which edges a run's inputs reached, and which they did not."""

from collections import defaultdict
from collections.abc import Iterator

from gaudi_models.suite.cases.edges import EXPERTS, TOKENS
from gaudi_models.suite.results import Run

_OF_A_CHECKPOINT = (TOKENS, EXPERTS)  # One checkpoint's highest says nothing of another's.
_SHOWN = 12


def edge_lines(run: Run) -> Iterator[str]:
    """Yields one line for each quantity. An edge is reached if any case that got a verdict sent it."""
    reached: dict[str, set[tuple[str, int | str]]] = defaultdict(set)
    wanted: dict[str, set[tuple[str, int | str]]] = defaultdict(set)
    for result in (each for each in run.results if each.judged):
        edges = result.evidence.edges
        for side, into in ((edges.reached, reached), (edges.reached, wanted), (edges.missed, wanted)):
            for quantity, values in side.items():
                whose = result.checkpoint if quantity in _OF_A_CHECKPOINT else ""
                into[quantity].update((whose, value) for value in values)
    for quantity, every in wanted.items():
        numbers = [value for _, value in reached[quantity] if isinstance(value, int)]
        line = f"{quantity}: {len(reached[quantity])} of {len(every)}" + (f", up to {max(numbers)}" if numbers else "")
        if missed := sorted({value for _, value in every - reached[quantity]}):
            more = f" and {len(missed) - _SHOWN} more" if len(missed) > _SHOWN else ""
            line += f"; not {', '.join(map(str, missed[:_SHOWN]))}{more}"
        yield line
