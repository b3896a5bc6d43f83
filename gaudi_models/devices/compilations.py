"""Counting the graphs that other processes compile on a Gaudi, from the files of the bridge's metrics."""

import re
from pathlib import Path

FILE_VARIABLE, TRIGGERS_VARIABLE = "PT_HPU_METRICS_FILE", "PT_HPU_METRICS_DUMP_TRIGGERS"
METRIC, TRIGGER = "graph_compilation", "metric_change"


def counting_environment(folder: Path) -> dict[str, str]:
    return {FILE_VARIABLE: str(folder / "metrics.json"), TRIGGERS_VARIABLE: TRIGGER, f"{FILE_VARIABLE}_FORMAT": "json"}


def compilations_in(folder: Path) -> int:
    """Of all the ranks. A file is no whole JSON until its process ends."""
    entry = re.compile(rf'"metric_name":\s*"{METRIC}"'.encode())
    return sum(len(entry.findall(path.read_bytes())) for path in folder.glob("metrics*"))
