"""pytest's options."""

import argparse
import os
import re
from collections.abc import Callable, Sequence
from typing import Any

import pytest

from gaudi_models.base.files import REPORTS_VARIABLE
from gaudi_models.base.options import EMULATED_CARDS, HPU_MODES
from gaudi_models.devices.choosing import DEVICES
from gaudi_models.engines.flags import ENGINE_FLAGS
from gaudi_models.engines.workers.faults import FAULT_FLAG
from gaudi_models.inputs import DATA_VARIABLE
from gaudi_models.plugin.plan import PLAN, for_a_worker
from gaudi_models.suite.cases.case import WORLD_SIZES
from gaudi_models.suite.cases.chosen import SPEC_FLAGS
from gaudi_models.suite.cases.models_file import FILE_NAMES
from gaudi_models.suite.cases.platform import PLATFORM_FLAGS, Platform
from gaudi_models.suite.cases.timing import CHOOSING_FLAGS, duration
from gaudi_models.suite.samples.specs import TIERS

GATES = ("contract", "outputs", "throughput", "lm-eval", "cost", "training", "segmentation")


def _list_of(allowed: Sequence[Any]) -> Callable[[str], list[Any]]:
    known = {str(value): value for value in allowed}

    def parse(text: str) -> list[Any]:
        if unknown := [word for word in text.split(",") if word not in known]:
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(known)}")
        return [known[word] for word in text.split(",")]

    return parse


def _count(text: str) -> int:
    if not re.fullmatch(r"[1-9][0-9]{0,5}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of cards")
    return int(text)


def _shard(text: str) -> tuple[int, int]:
    if not ((found := re.fullmatch(r"([0-9]{1,6})/([0-9]{1,6})", text)) and 1 <= int(found[1]) <= int(found[2])):
        raise argparse.ArgumentTypeError(f"{text!r} is not K/N with K from 1 to N, such as 2/4")
    return int(found[1]), int(found[2])


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("gaudi-models").addoption
    several: dict[str, Any] = {"action": "extend", "default": []}
    add("--device", choices=DEVICES, default="auto", help="where the models run (default: auto)")
    for flag, settings in ENGINE_FLAGS.items():
        add(*dict.fromkeys([flag.replace("_", "-"), flag]), **settings)
    add("--hpu-mode", choices=HPU_MODES, default="", help="on a Gaudi, this mode alone (default: both)")
    add("--emulated-card", choices=EMULATED_CARDS, default=Platform.emulated_card, help="default: %(default)s")
    add("--emulated-release", metavar="X.Y.Z", default=Platform.emulated_release, help="default: %(default)s")
    add("--world-size", type=_list_of(WORLD_SIZES), **several, metavar="N[,N]", help="cases on N ranks")
    add("--cards", type=_count, metavar="N", help="fail on a host with fewer (default: 8 for a nightly on Gaudi)")
    add("--tier", type=_list_of(TIERS), **several, metavar="TIER[,TIER]", help=", ".join(TIERS))
    add("--gate", type=_list_of(GATES), **several, metavar="GATE[,GATE]", help=", ".join(GATES))
    add("--model", action="append", default=[], metavar="PATH", help="judge this folder or hub name")
    add("--models", metavar="FILE", help=f"judge the models that this YAML file lists (default: {FILE_NAMES[0]})")
    for flag, settings in (SPEC_FLAGS | PLATFORM_FLAGS | CHOOSING_FLAGS).items():
        add(*dict.fromkeys([flag.replace("_", "-"), flag]), **settings)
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
    add(
        "--resume", action="store_true", help="go on with the report folder's run, if unfinished and of the same inputs"
    )
    add("--budget", type=duration, metavar="TIME", help="run the most telling cases that fit this time, such as 2h")
    add("--plan", action="store_true", help="print what would run, on how many cards and for how long")
    add("--plant", **FAULT_FLAG)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "nightly: slow, so run only with --nightly")


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node: Any) -> None:
    node.workerinput |= for_a_worker(node.config.stash[PLAN])
