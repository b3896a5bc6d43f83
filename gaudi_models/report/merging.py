"""One run from those of several runners."""

from collections.abc import Mapping
from dataclasses import replace

from gaudi_models.errors import GaudiModelsError
from gaudi_models.suite.results import Result, Run

# The other inputs may differ from host to host.
_SHARED_INPUTS = ("code", "options", "baselines and known failures", "models file", "prompts")


def merged(parts: Mapping[str, Run]) -> Run:
    """`parts` are keyed by their file. A shard that is missing makes the run incomplete."""
    troubles = [f"{name} holds no result." for name, run in parts.items() if not run.results]
    interrupted = any(run.interrupted for run in parts.values())
    parts = {name: run for name, run in parts.items() if run.engine} or parts  # the others never learnt their setting
    (first_name, first), runs = next(iter(parts.items())), list(parts.values())
    owners: dict[tuple[str, str], str] = {}
    for name, run in parts.items():
        for what in (what for what, value in run.setting.items() if value != first.setting[what]):
            raise GaudiModelsError(f"{first_name} and {name} are not parts of one run: the {what} differs")
        for what in (what for what in _SHARED_INPUTS if run.inputs.get(what) != first.inputs.get(what)):
            troubles.append(f"{first_name} and {name} are not parts of one run: they differ in their {what}.")
        if run.shard.partition("/")[2] != first.shard.partition("/")[2]:
            raise GaudiModelsError(f"{first_name} and {name} were split into different numbers of shards")
        for result in run.results:
            if owners.setdefault(result.key, name) != name:
                raise GaudiModelsError(f"{owners[result.key]} and {name} both hold {result.name}")
    count = int(first.shard.partition("/")[2] or 0)
    absent = [shard for number in range(1, count + 1) if (shard := f"{number}/{count}") not in {r.shard for r in runs}]
    missing = [
        Result(f"shard {shard}", "test", "ERROR", f"shard {shard} is not among those merged") for shard in absent
    ]
    packages = sorted({package for run in runs for package in run.software})
    return replace(
        first,
        started=min(run.started for run in runs),
        seconds=max(run.seconds for run in runs),
        software={name: " and ".join(sorted({r.software.get(name, "none") for r in runs})) for name in packages},
        results=[result for run in runs for result in run.results] + missing,
        interrupted=interrupted,
        unreached=sum(run.unreached for run in runs),
        troubles=[trouble for run in runs for trouble in run.troubles] + troubles,
        inputs={},
        shard="",
    )
