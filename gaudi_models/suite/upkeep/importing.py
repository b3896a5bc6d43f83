"""Reading optimum-habana's tests/baselines/fixture/tests/test_text_generation_example.json."""

import math
import re
from collections import Counter
from pathlib import Path
from typing import Any

from gaudi_models.base.files import read_json
from gaudi_models.errors import GaudiModelsError
from gaudi_models.suite.store.folder import BaselineStore
from gaudi_models.suite.store.thresholds import ImportedBaseline, ImportedFigure

NAME = "optimum-habana"
_SWITCHES = "(?:-True|-False)"  # releases keep adding such columns
# For each of its tests: what the parameters mean, and what the test fixes.
_TESTS: dict[str, tuple[str, dict[str, Any]]] = {
    "bf16_1x": (rf"(?P<model>.+)-(?P<batch_size>\d+){_SWITCHES}+", {}),
    "deepspeed": (rf"(?P<model>.+)-(?P<world_size>\d+)-(?P<batch_size>\d+){_SWITCHES}*", {}),
    "torch_compile": (rf"(?P<model>.+?){_SWITCHES}*", {"fast_path": "compile"}),
    "torch_compile_distributed": (rf"(?P<model>.+?){_SWITCHES}*", {"fast_path": "compile", "world_size": 8}),
}


def add_imported(store: BaselineStore, new: ImportedBaseline) -> Path:
    """Earlier figures stay, unless the new file has the same workload."""
    with store.locked():
        earlier, workloads = store.read(ImportedBaseline, NAME) or new, {each.workload for each in new.figures}
        if kept := [each for each in earlier.figures if each.workload not in workloads]:
            sources = dict.fromkeys([*earlier.imported_from.split(" and "), new.imported_from])
            new = ImportedBaseline(" and ".join(sources), kept + new.figures)
        return store.write(NAME, new)


def read_optimum_habana(path: Path) -> tuple[ImportedBaseline, Counter[str]]:
    """The figures, and how many were left out of each test whose workload we do not run."""
    entries = read_json(path)
    if not isinstance(entries, dict) or not all(isinstance(cards, dict) for cards in entries.values()):
        raise GaudiModelsError(f"{path}: expected optimum-habana's baselines, an object of test ids and their devices")
    figures: list[ImportedFigure] = []
    left_out: Counter[str] = Counter()
    for node_id, cards in entries.items():
        name = node_id.rpartition("::")[2]
        test, _, parameters = name.removeprefix("test_text_generation_").removesuffix("]").partition("[")
        pattern, fixed = _TESTS.get(test, ("(?!)", {}))
        for card, values in cards.items():
            if (
                not (found := re.fullmatch(pattern, parameters))
                or not isinstance(values, dict)
                or "throughput" not in values
            ):
                left_out[test] += 1
                continue
            speed = values["throughput"]
            if type(speed) not in (int, float) or not 0 < speed < math.inf:
                raise GaudiModelsError(f"{path}: {name} on {card}: the throughput {speed!r:.40} is no positive number")
            given = {key: value if key == "model" else int(value) for key, value in found.groupdict().items()}
            workload: dict[str, Any] = {"world_size": 1, "batch_size": 1, "fast_path": "graphs"} | fixed | given
            figures.append(ImportedFigure(name, card.lower(), tokens_per_second=float(speed), **workload))
    if not figures:
        raise GaudiModelsError(f"{path} holds no throughput of optimum-habana's bf16 text generation tests")
    return ImportedBaseline(f"{NAME}'s {path.name}", figures), left_out
