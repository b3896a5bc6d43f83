"""Small pieces that the commands' parsers share."""

import argparse
import os
from collections.abc import Callable
from typing import Any

from gaudi_models.devices import DEVICES
from gaudi_models.evaluation import DATA_VARIABLE


def add_flag(group: Any, name: str, *aliases: str, **settings: Any) -> None:
    """Accepts the name with underscores and with hyphens."""
    spellings = [spelling for each in (name, *aliases) for spelling in (each, each.replace("_", "-"))]
    group.add_argument(*dict.fromkeys(spellings), **settings)


def add_switch(group: Any, name: str, text: str, *aliases: str) -> None:
    add_flag(group, name, *aliases, action="store_true", help=text)


def add_device(group: Any) -> None:
    add_flag(group, "--device", "-d", choices=DEVICES, default="auto", help="default: an accelerator if there is one")


def add_eval_data(group: Any) -> None:
    text = f"a folder of <task>/<split>.jsonl files, used in place of the hub (or set {DATA_VARIABLE})"
    add_flag(group, "--eval_data", metavar="DIR", default=os.environ.get(DATA_VARIABLE) or None, help=text)


def add_baselines(group: Any) -> None:
    add_flag(group, "--baselines", metavar="DIR", default="baselines", help="the baselines folder (default: baselines)")


def at_least(minimum: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if int(text) < minimum:
            raise argparse.ArgumentTypeError(f"must be at least {minimum}")
        return int(text)

    return whole_number
