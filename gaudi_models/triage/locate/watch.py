"""What a traced run is asked to keep."""

from dataclasses import dataclass, field
from pathlib import Path

from gaudi_models.triage.locate.readout import Query
from gaudi_models.triage.locate.sites import Survey

WATCH_VARIABLE = "GAUDI_MODELS_WATCH"  # It tells a server's workers.


@dataclass(frozen=True)
class Watch:
    request: int
    kept: dict[int, list[int]]  # by row: positions
    folder: str
    query: Query | None = None  # if set, only this query's attention weights are wanted
    survey: Survey | None = None  # if set, its sites are wanted in place of the usual points
    text: list[int] = field(default_factory=list)  # of a server's one row, with its answer

    def path(self, rank: int) -> Path:
        return Path(self.folder) / f"rank{rank}.safetensors"
