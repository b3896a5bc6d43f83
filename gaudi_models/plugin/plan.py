"""A run's options, checked and read once into one record."""

import os
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pytest

from gaudi_models.devices import require_devices
from gaudi_models.engines.flags import engine_device, read_engine
from gaudi_models.engines.protocol import NATIVE
from gaudi_models.errors import OptionError
from gaudi_models.parallel.launch import threads_for
from gaudi_models.records import from_plain, to_plain
from gaudi_models.suite.case import Case, parse_case
from gaudi_models.suite.known import KnownFailure, read_known
from gaudi_models.suite.plants import checked_plant
from gaudi_models.suite.selection import Selection
from gaudi_models.suite.subjects import NAMED, custom_subject
from gaudi_models.suite.target import Target
from gaudi_models.triage.report.resuming import settled_results
from gaudi_models.triage.report.run import Result, Run, read_run
from gaudi_models.triage.report.writing import finished_run

REPORTS_VARIABLE = "GAUDI_MODELS_REPORTS"
_SHARED = "gaudi_models"


@dataclass(frozen=True)
class RunPlan:
    selection: Selection
    named_cases: tuple[Case, ...]
    gates: tuple[str, ...]
    other_tests: bool  # whether tests that are not cases run too
    may_leave_out: bool  # whether a lack of network or data is a skip and not a failure
    baselines: Path
    scratch: Path
    known: tuple[KnownFailure, ...]
    plant: str | None
    locate: int  # how many wrong cases of each checkpoint
    report_folder: Path
    earlier: Run | None
    shard: tuple[int, int] = (1, 1)  # which, and of how many
    resumed: tuple[Result, ...] = ()
    resuming_note: str = ""

    def run_of(self, results: list[Result], started: float, project: Path) -> Run:
        shard = "{}/{}".format(*self.shard) if self.shard != (1, 1) else ""
        return replace(
            finished_run(self.selection.target, started, results, project), plant=self.plant or "", shard=shard
        )

    @property
    def device(self) -> str:
        return self.selection.target.device


PLAN = pytest.StashKey[RunPlan]()


def read_plan(config: pytest.Config) -> RunPlan:
    option = config.option
    engine = read_engine(option)
    if engine.server and not (option.model or option.case):
        raise OptionError("--engine openai needs --model: the checkpoint that the server serves")
    if shared := _from_the_controller(config):
        device, scratch = shared["device"], shared["scratch"]
        # More threads than cores do not just share them: they spin, and everything runs many times slower.
        if "OMP_NUM_THREADS" not in os.environ:
            os.environ["OMP_NUM_THREADS"] = str(threads_for(ranks=1))
            if torch := sys.modules.get("torch"):  # a conftest.py got there first
                torch.set_num_threads(threads_for(ranks=1))
    else:
        device = engine_device(engine, option.device)
        require_devices(device, max(option.world_size, default=1))
        folder = tempfile.TemporaryDirectory(prefix="gaudi-models-run-")
        config.add_cleanup(folder.cleanup)
        scratch = folder.name
    if "throughput" in option.gate and getattr(option, "numprocesses", None):
        raise OptionError("--gate throughput cannot run under -n: the workers would slow each other down")

    models = tuple(map(custom_subject, option.model))
    if len({model.name for model in models}) < len(set(models)):
        raise OptionError("--model: two checkpoints have one name, and so would their cases; rename a folder")
    if option.plant and option.update_baselines:
        raise OptionError("--plant and --update-baselines contradict each other")
    if option.update_baselines and (option.resume or option.shard != (1, 1)):
        raise OptionError("--update-baselines needs all of a checkpoint's cases in one run: not --shard or --resume")
    subjects = [*models, *NAMED.values()]
    baselines = Path(option.baselines) if option.baselines else config.rootpath / "baselines"
    narrowed = bool(option.world_size or option.model or option.case or engine.name != NATIVE)
    other_tests = not (narrowed or option.tier or option.gate or option.update_baselines)
    target = Target(device, option.hpu_mode, option.emulated_card, option.emulated_release, engine)
    contract = ("contract",) if other_tests and (target.on_gaudi or not option.nightly) else ()
    cost = ("cost",) if other_tests and option.nightly and not target.on_gaudi else ()
    named = tuple(case for case_id in option.case for case in target.named(parse_case(case_id, subjects)))
    usual_gates = (*contract, "outputs", "lm-eval", *cost, "training", "segmentation")
    if narrowed:
        usual_gates = tuple(dict.fromkeys(case.gate for case in named)) or ("outputs",)
    in_ci = os.environ.get("CI", "").lower() not in ("", "0", "false")
    plan = RunPlan(
        selection=Selection(tuple(option.tier), tuple(sorted(set(option.world_size))), models, option.nightly, target),
        named_cases=named,
        gates=tuple(option.gate) or usual_gates,
        other_tests=other_tests,
        may_leave_out=not (in_ci or option.tier or option.model or option.case or option.gate or option.nightly),
        baselines=baselines,
        scratch=Path(scratch),
        known=tuple(read_known(baselines)),
        plant=checked_plant(option.plant),
        locate=option.locate,
        report_folder=Path(
            option.report_dir or os.environ.get(REPORTS_VARIABLE) or config.rootpath / "reports"
        ).absolute(),
        earlier=read_run(Path(option.earlier)) if option.earlier else None,
        shard=option.shard,
    )
    return _with_resumed(config, plan) if option.resume else plan


def _with_resumed(config: pytest.Config, plan: RunPlan) -> RunPlan:
    if shared := _from_the_controller(config):
        return replace(plan, resumed=from_plain(tuple[Result, ...], shared["resumed"]))
    results, note = settled_results(plan.report_folder, plan.run_of([], time.time(), config.rootpath))
    return replace(plan, resumed=tuple(results), resuming_note=note)


def for_a_worker(plan: RunPlan) -> dict[str, Any]:
    """xdist: the workers share the controller's device, scratch folder and earlier results."""
    resumed = to_plain(plan.resumed, tuple[Result, ...])
    return {_SHARED: {"device": plan.device, "scratch": str(plan.scratch), "resumed": resumed}}


def _from_the_controller(config: pytest.Config) -> dict[str, Any] | None:
    return getattr(config, "workerinput", {}).get(_SHARED)
