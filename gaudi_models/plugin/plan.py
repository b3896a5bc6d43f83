"""A run's options, checked and read once into one record."""

import argparse
import os
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil
import pytest

from gaudi_models.base.records import from_plain, to_plain
from gaudi_models.devices.cards import visible_modules
from gaudi_models.devices.choosing import device_count, require_devices, require_expected
from gaudi_models.devices.launch import threads_for
from gaudi_models.engines.flags import engine_device, read_engine
from gaudi_models.engines.protocol import NATIVE
from gaudi_models.engines.workers.faults import checked_fault
from gaudi_models.errors import OptionError
from gaudi_models.plugin.first import default_report_folder, runs_tests
from gaudi_models.report import history
from gaudi_models.report.results import Declarations
from gaudi_models.report.writing import new_run
from gaudi_models.suite.cases.case import WORLD_SIZES, Case, parse_case
from gaudi_models.suite.cases.chosen import carded_model, specs_from
from gaudi_models.suite.cases.listed import ListedModel
from gaudi_models.suite.cases.models_file import FILE_NAMES, read_models
from gaudi_models.suite.cases.platform import Platform, refuse_quant_config, seed_or_today
from gaudi_models.suite.cases.schedule import Host, Past
from gaudi_models.suite.cases.selection import Selection
from gaudi_models.suite.cases.timing import TimingPlan
from gaudi_models.suite.samples.specs import NAMED, ModelSpec

_SHARED = "gaudi_models"


@dataclass(frozen=True)
class Schedule:
    host: Host
    past: dict[str, Past]  # by gate and id
    budget: float  # seconds; 0 if there is none
    deadline: float


@dataclass(frozen=True)
class RunPlan:
    selection: Selection
    named_cases: tuple[Case, ...]
    gates: tuple[str, ...]
    other_tests: bool  # whether tests that are not cases run too
    may_leave_out: bool  # whether a lack of network or data is a skip and not a failure
    baselines: Path
    scratch: Path
    known: Declarations
    fault: str | None
    locate: int  # how many wrong cases of each checkpoint
    cards: int  # that the host had when the run began; 0 for a CPU or the emulator
    shard: tuple[int, int] = (1, 1)  # which, and of how many
    settled: tuple[str, ...] = ()  # the tests whose verdicts a resumed run took over
    models_file: Path | None = None
    listed: tuple[ListedModel, ...] = ()  # the models of that file
    schedule: Schedule | None = None  # for --plan and --budget

    @property
    def specs(self) -> list[ModelSpec]:
        """Returns the user's models that can be opened."""
        return [*self.selection.models, *(model.spec for model in self.listed if not model.trouble)]

    def platform_of(self, spec: ModelSpec) -> Platform:
        own = (model.platform for model in self.listed if model.asked == replace(spec, family=""))
        return next(own, self.selection.platform)

    @property
    def device(self) -> str:
        return self.selection.platform.device


PLAN = pytest.StashKey[RunPlan]()


def report_folder(config: pytest.Config) -> Path:
    return Path(config.option.report_dir or default_report_folder(config)).absolute()


def read_plan(config: pytest.Config) -> RunPlan:
    option = config.option
    if runs_tests(option):
        refuse_quant_config("pytest")
    engine = read_engine(option)
    if not (option.model or option.models) and (model := carded_model(option)):
        option.model = [model]
    if engine.server and not (option.model or option.case or option.models):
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
    seed = shared["seed"] if shared else seed_or_today(option.seed)
    card = option.hpu_mode, option.emulated_card, option.emulated_release
    platform = Platform(device, *card, engine, seed, option.eval_drop or 0.0, TimingPlan.read(option))
    models_file = _models_file(option, engine.name)
    listed = _listed(models_file, option, platform) if models_file else ()
    listed_gates = tuple(dict.fromkeys(gate for model in listed for gate in model.gates))
    if "throughput" in (listed_gates or option.gate) and getattr(option, "numprocesses", None):
        raise OptionError("--gate throughput cannot run under -n: the workers would slow each other down")

    if platform.timing != TimingPlan() and "throughput" not in (listed_gates or option.gate):
        raise OptionError("--against, --sizes, --timing-limit and --propose-thresholds need --gate throughput")
    if option.against and option.update_baselines:
        raise OptionError("--against and --update-baselines contradict each other")

    models = () if models_file else tuple(specs_from(option))
    platform.require_run_flags(option.run_flags or ())
    if option.plant and option.update_baselines:
        raise OptionError("--plant and --update-baselines contradict each other")
    if option.update_baselines and (option.resume or option.shard != (1, 1) or option.budget):
        raise OptionError(
            "--update-baselines needs all of a checkpoint's cases in one run: not --shard or --resume or --budget"
        )
    specs = [*models, *NAMED.values()]
    baselines = Path(option.baselines) if option.baselines else config.rootpath / "baselines"
    narrowed = bool(option.world_size or option.model or option.models or option.case or engine.name != NATIVE)
    other_tests = not (narrowed or option.tier or option.gate or option.update_baselines)
    contract = ("contract",) if other_tests and (platform.on_gaudi or not option.nightly) else ()
    cost = ("cost",) if other_tests and option.nightly and not platform.on_gaudi else ()
    named = tuple(case for case_id in option.case for case in _named(case_id, specs, platform, listed))
    usual_gates = (*contract, "outputs", "lm-eval", *cost, "training", "segmentation")
    if narrowed:
        usual_gates = tuple(dict.fromkeys(case.gate for case in named)) or ("outputs",)
        usual_gates += ("lm-eval",) if option.eval_card and not named else ()
    in_ci = os.environ.get("CI", "").lower() not in ("", "0", "false")
    if not shared and runs_tests(option):
        require_expected(device, _expected_cards(option, device, named))
    cards = shared["cards"] if shared else (device_count(device) or 0) if device in ("hpu", "cuda") else 0
    return RunPlan(
        selection=Selection(
            tuple(option.tier), tuple(sorted(set(option.world_size))), models, option.nightly, platform
        ),
        named_cases=named,
        gates=tuple(option.gate) or (listed_gates if listed and not named else usual_gates),
        other_tests=other_tests,
        may_leave_out=not (
            in_ci or listed or option.tier or option.model or option.case or option.gate or option.nightly
        ),
        baselines=baselines,
        scratch=Path(scratch),
        known=Declarations.read(
            baselines, bool(option.baselines) and not option.update_baselines, report_folder(config)
        ),
        fault=checked_fault(option.plant),
        locate=option.locate,
        cards=cards,
        shard=option.shard,
        settled=tuple(shared["settled"]) if shared else (),
        models_file=models_file,
        listed=listed,
        schedule=from_plain(Schedule | None, shared["schedule"])
        if shared
        else _schedule(config, platform, cards, models_file),
    )


def _schedule(config: pytest.Config, platform: Platform, cards: int, models_file: Path | None) -> Schedule | None:
    if not (config.option.budget or config.option.plan):
        return None
    budget, started = config.option.budget or 0.0, psutil.Process().create_time()
    past = history.latest_of_each(report_folder(config), new_run(platform, config.rootpath, models_file))
    return Schedule(Host(getattr(config.option, "numprocesses", None) or 1, cards), past, budget, started + budget)


def _models_file(option: argparse.Namespace, engine: str) -> Path | None:
    """A failure's own command names its model and its case, and must work where the settings name a file."""
    if option.model and option.case:
        return None
    if option.models is not None:
        if option.model or option.tier:
            raise OptionError("--models lists what is judged, so it goes with neither --model nor --tier")
        return Path(option.models).expanduser().absolute()
    if option.model or option.tier or engine != NATIVE:
        return None
    places = [Path(word.partition("::")[0]) for word in getattr(option, "file_or_dir", ())] or [Path()]
    files = (place if place.name == name else place / name for place in places for name in FILE_NAMES)
    if len(found := list(dict.fromkeys(path.absolute() for path in files if os.path.isfile(path)))) > 1:
        raise OptionError(f"{found[0]} and {found[1]} both list models; choose one with --models")
    return found[0] if found else None


def _listed(path: Path, option: argparse.Namespace, platform: Platform) -> tuple[ListedModel, ...]:
    """--gate narrows each model's gates, and --world-size serves those that name no ranks."""
    listed = []
    for model in read_models(path, option, platform):
        gates = tuple(gate for gate in model.gates if gate in (option.gate or model.gates))
        ranks = model.ranks or (() if model.platform.engine.server else tuple(sorted(set(option.world_size))))
        if gates or option.case:
            listed.append(replace(model, gates=gates or model.gates, ranks=ranks))
    if not listed:
        raise OptionError(f"--gate: no model of {path} has the gate {' or '.join(option.gate)}")
    return tuple(listed)


def _named(case_id: str, specs: list[ModelSpec], platform: Platform, listed: Sequence[ListedModel]) -> list[Case]:
    for model in listed:
        if f"{model.asked.name}-" in case_id:  # That name lacks only the family.
            return model.platform.named(parse_case(case_id, [model.spec]))
    return platform.named(parse_case(case_id, specs))


def _expected_cards(option: argparse.Namespace, device: str, named: Sequence[Case]) -> int:
    """Unless told otherwise, a nightly on Gaudi expects to run all its cases: a lost card looks like a smaller host."""
    if option.cards or not (option.nightly and device == "hpu"):
        return option.cards or 0
    sizes = [case.world_size for case in named] or option.world_size or WORLD_SIZES
    return len(visible_modules() or ()) or max(sizes)


def for_a_worker(plan: RunPlan) -> dict[str, Any]:
    """What xdist's workers take from the controller."""
    place = {"device": plan.device, "scratch": str(plan.scratch), "cards": plan.cards}
    choice = {"settled": plan.settled, "seed": plan.selection.platform.seed}
    return {_SHARED: place | choice | {"schedule": to_plain(plan.schedule, Schedule | None)}}


def _from_the_controller(config: pytest.Config) -> dict[str, Any] | None:
    return getattr(config, "workerinput", {}).get(_SHARED)
