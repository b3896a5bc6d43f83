"""The bridge's counts of compiled graphs and of fallbacks, as its functions and its metrics file tell them."""

import contextlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from gaudi_models.devices.compilations import FILE_VARIABLE, METRIC, TRIGGER, TRIGGERS_VARIABLE
from gaudi_models.runtime.emulator.card import CARD, NotEmulated


@dataclass
class _Compilations:
    start: int = 0
    end: int | None = None

    def stats(self) -> list[tuple[str, int]]:
        return [("TotalNumber", (CARD.graphs_compiled if self.end is None else self.end) - self.start)]


class _Fallbacks:
    def stats(self) -> list[tuple[str, object]]:
        return [("TotalNumber", CARD.fallbacks.total()), ("FallbackOps", CARD.fallbacks)]


def metric_global(name: str) -> _Compilations | _Fallbacks | None:
    return _Compilations() if name == METRIC else _Fallbacks() if name == "cpu_fallback" else None


@contextlib.contextmanager
def metric_localcontext(name: str) -> Iterator[_Compilations]:
    if name != METRIC:
        raise NotEmulated(f"the metric {name}")
    metric = _Compilations(CARD.graphs_compiled)
    try:
        yield metric
    finally:
        metric.end = CARD.graphs_compiled


def save_each_change() -> None:
    """Each process has a file of its own, which holds a JSON array that is still open."""
    if not os.environ.get(FILE_VARIABLE) or TRIGGER not in os.environ.get(TRIGGERS_VARIABLE, "").split(","):
        return
    name = os.environ[FILE_VARIABLE]

    def save() -> None:
        path = Path(f"{name}.{os.getpid()}")
        path.parent.mkdir(parents=True, exist_ok=True)
        entry = {"metric_name": METRIC, "triggered_by": TRIGGER, "statistics": dict(_Compilations().stats())}
        with path.open("a", encoding="utf-8") as file:
            file.write((",\n" if file.tell() else "[") + json.dumps(entry))

    CARD.on_compilation = save
