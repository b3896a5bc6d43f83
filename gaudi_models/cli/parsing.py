"""Small pieces that the commands' parsers share."""

import argparse
import os
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NoReturn

from gaudi_models.base.files import printable
from gaudi_models.base.options import EMULATED, EMULATED_CARDS, HPU_MODES, RunOptions
from gaudi_models.devices.choosing import DEVICES
from gaudi_models.engines.flags import engine_device
from gaudi_models.engines.protocol import EngineChoice
from gaudi_models.errors import OptionError, without_secrets
from gaudi_models.inputs import DATA_VARIABLE
from gaudi_models.suite.cases.platform import Platform, seed_or_today
from gaudi_models.suite.cases.timing import TimingPlan


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """One line, where argparse would first list every flag."""
        message = re.sub(r"^argument ([^/: ]+)[^: ]*", r"\1", message)  # one spelling is enough
        self.exit(2, printable(without_secrets(f"error: {message} (see {self.prog} --help)")) + "\n")


def add_flag(group: Any, name: str, *aliases: str, **settings: Any) -> None:
    """Accepts the name with underscores and with hyphens."""
    spellings = [spelling for each in (name, *aliases) for spelling in (each, each.replace("_", "-"))]
    group.add_argument(*dict.fromkeys(spellings), **settings)


def add_switch(group: Any, name: str, text: str, *aliases: str) -> None:
    add_flag(group, name, *aliases, action="store_true", help=text)


def add_device(group: Any) -> None:
    add_flag(group, "--device", "-d", choices=DEVICES, default="auto", help="default: an accelerator if there is one")


def add_gaudi_flags(group: Any, default_mode: str) -> None:
    add_flag(group, "--hpu_mode", choices=HPU_MODES, help=f"default: {default_mode}")
    add_flag(group, "--emulated_card", choices=EMULATED_CARDS, help=f"default: {RunOptions.emulated_card}")
    add_flag(group, "--emulated_release", metavar="X.Y.Z", help=f"default: {RunOptions.emulated_release}")


def emulation(args: argparse.Namespace, device: str) -> dict[str, Any]:
    """The emulator's settings that were given."""
    given = {name: value for name in ("emulated_card", "emulated_release") if (value := getattr(args, name))}
    if given and device != EMULATED:
        raise OptionError(f"--{next(iter(given))} needs --device {EMULATED}")
    return given


def read_platform(args: argparse.Namespace, engine: EngineChoice = Platform.engine) -> Platform:
    device = engine_device(engine, args.device)
    platform = Platform(device, args.hpu_mode or "", engine=engine, **emulation(args, device))
    seed, eval_drop = seed_or_today(vars(args).get("seed")), vars(args).get("eval_drop") or 0.0
    return replace(platform, seed=seed, eval_drop=eval_drop, timing=TimingPlan.read(args))


def add_eval_data(group: Any) -> None:
    text = f"a folder of <task>/<split>.jsonl files, used in place of the hub (or set {DATA_VARIABLE})"
    add_flag(group, "--eval_data", metavar="DIR", default=os.environ.get(DATA_VARIABLE) or None, help=text)


def add_baselines(group: Any) -> None:
    add_flag(group, "--baselines", metavar="DIR", default="baselines", help="the baselines folder (default: baselines)")


def reason(text: str) -> str:
    if not text.strip():
        raise argparse.ArgumentTypeError("must say why")
    return text.strip()


def positive(text: str) -> float:
    if not 0 < float(text) < float("inf"):
        raise argparse.ArgumentTypeError("must be a positive number")
    return float(text)


def at_least(minimum: int, limit: float = float("inf")) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if int(text) < minimum:
            raise argparse.ArgumentTypeError(f"must be at least {minimum}")
        if int(text) > limit:
            raise argparse.ArgumentTypeError(f"is over the limit of {limit:,}")
        return int(text)

    return whole_number
