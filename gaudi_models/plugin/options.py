"""pytest's options, read once into one record."""

import argparse
import contextlib
import os
import re
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pytest

from gaudi_models.devices import DEVICES, require_devices
from gaudi_models.engines.flags import ENGINE_FLAGS, engine_device, read_engine
from gaudi_models.engines.protocol import NATIVE
from gaudi_models.errors import GaudiModelsError, OptionError
from gaudi_models.evaluation import DATA_VARIABLE
from gaudi_models.files import printable
from gaudi_models.options import EMULATED_CARDS, HPU_MODES
from gaudi_models.parallel.launch import interrupted_by_sigterm, threads_for
from gaudi_models.records import from_plain, to_plain
from gaudi_models.suite.case import WORLD_SIZES, Case, parse_case
from gaudi_models.suite.known import KnownFailure, read_known
from gaudi_models.suite.plants import PLANT_FLAG, checked_plant
from gaudi_models.suite.selection import Selection
from gaudi_models.suite.subjects import NAMED, TIERS, custom_subject
from gaudi_models.suite.target import Target
from gaudi_models.triage.report.resuming import settled_results
from gaudi_models.triage.report.run import Result, Run, read_run
from gaudi_models.triage.report.writing import finished_run

GATES = ("contract", "outputs", "throughput", "lm-eval", "cost", "training", "segmentation")
REPORTS_VARIABLE = "GAUDI_MODELS_REPORTS"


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


def _list_of(allowed: Sequence[Any]) -> Callable[[str], list[Any]]:
    known = {str(value): value for value in allowed}

    def parse(text: str) -> list[Any]:
        if unknown := [word for word in text.split(",") if word not in known]:
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(known)}")
        return [known[word] for word in text.split(",")]

    return parse


def _shard(text: str) -> tuple[int, int]:
    if not ((found := re.fullmatch(r"([0-9]{1,6})/([0-9]{1,6})", text)) and 1 <= int(found[1]) <= int(found[2])):
        raise argparse.ArgumentTypeError(f"{text!r} is not K/N with K from 1 to N, such as 2/4")
    return int(found[1]), int(found[2])


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("gaudi-models").addoption
    several: dict[str, Any] = {"action": "extend", "default": []}
    add("--device", choices=DEVICES, default="auto", help="where the models run (default: auto)")
    for flag, settings in ENGINE_FLAGS.items():
        add(flag.replace("_", "-"), **settings)
    add("--hpu-mode", choices=HPU_MODES, default="", help="on a Gaudi, this mode alone (default: both)")
    add("--emulated-card", choices=EMULATED_CARDS, default=Target.emulated_card, help="default: %(default)s")
    add("--emulated-release", metavar="X.Y.Z", default=Target.emulated_release, help="default: %(default)s")
    add("--world-size", type=_list_of(WORLD_SIZES), **several, metavar="N[,N]", help="cases on N ranks")
    add("--tier", type=_list_of(TIERS), **several, metavar="TIER[,TIER]", help=", ".join(TIERS))
    add("--gate", type=_list_of(GATES), **several, metavar="GATE[,GATE]", help=", ".join(GATES))
    add("--model", action="append", default=[], metavar="PATH", help="judge this folder or hub name")
    add("--case", action="append", default=[], metavar="ID", help="run this case alone")
    add("--nightly", action="store_true", help="the whole tiny matrix, the small-tier cover and the slow tests")
    add("--update-baselines", action="store_true", help="record baselines anew, and keep those whose cases pass")
    add("--baselines", metavar="DIR", help="the baselines folder (default: baselines/ in the root directory)")
    add("--eval-data", metavar="DIR", default=os.environ.get(DATA_VARIABLE), help=f"or set {DATA_VARIABLE}")
    add("--case-timeout", type=float, metavar="SECONDS", help="how long a rank may stay silent (default: by tier)")
    add("--report-dir", metavar="DIR", help=f"default: {REPORTS_VARIABLE}, or reports/ in the root directory")
    add("--earlier", metavar="RUN", help="the run.json to report against (default: the latest like this run)")
    add(
        "--locate",
        type=int,
        default=1,
        metavar="N",
        help="trace the first N wrong cases of each checkpoint (default: 1)",
    )
    add("--shard", type=_shard, default=(1, 1), metavar="K/N", help="run the Kth of N equal parts of the selection")
    add("--resume", action="store_true", help="go on with the report folder's run, if that was interrupted")
    add("--plant", **PLANT_FLAG)


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "nightly: slow, so run only with --nightly")
    try:
        config.stash[PLAN] = _with_resumed(config, _read_plan(config))
    except GaudiModelsError as error:
        raise pytest.UsageError(printable(str(error))) from error
    sigterm = contextlib.ExitStack()
    sigterm.enter_context(interrupted_by_sigterm())
    config.add_cleanup(sigterm.close)


def _with_resumed(config: pytest.Config, plan: RunPlan) -> RunPlan:
    if not config.option.resume:
        return plan
    if shared := getattr(config, "workerinput", {}).get("gaudi_models"):
        return replace(plan, resumed=from_plain(tuple[Result, ...], shared["resumed"]))
    results, note = settled_results(plan.report_folder, plan.run_of([], time.time(), config.rootpath))
    return replace(plan, resumed=tuple(results), resuming_note=note)


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node: Any) -> None:
    """xdist: the workers share the controller's device and scratch folder."""
    plan = node.config.stash[PLAN]
    node.workerinput["gaudi_models"] = {
        "device": plan.device,
        "scratch": str(plan.scratch),
        "resumed": to_plain(plan.resumed, tuple[Result, ...]),
    }


def _read_plan(config: pytest.Config) -> RunPlan:
    option = config.option
    engine = read_engine(option)
    if engine.server and not (option.model or option.case):
        raise OptionError("--engine openai needs --model: the checkpoint that the server serves")
    if shared := getattr(config, "workerinput", {}).get("gaudi_models"):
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
    return RunPlan(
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
