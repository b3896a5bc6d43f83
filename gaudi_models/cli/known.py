"""`baselines known`: declare known failures, and withdraw them."""

import argparse
from dataclasses import replace
from typing import Any

from gaudi_models.cli.parsing import add_baselines, add_flag, reason
from gaudi_models.devices import DEVICES
from gaudi_models.engines.protocol import NATIVE
from gaudi_models.errors import OptionError
from gaudi_models.files import printable
from gaudi_models.suite.known import KnownFailure, change_known, read_known
from gaudi_models.suite.store import BaselineStore
from gaudi_models.triage.upkeep.listing import known_in_words

_GATES = ("outputs", "lm-eval", "training", "throughput", "cost", "segmentation")
_GATE_WORDS = {"-rows": "lm-eval", "-train": "training", "clipseg-": "segmentation"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    changes = parser.add_subparsers(dest="change", required=True)
    text = "excuse these cases while they fail; they go red once they pass"
    add = changes.add_parser("add", help=text, description=text)
    add.set_defaults(act=_add)
    add_baselines(add)
    add.add_argument("cases", metavar="CASE", help="a case id, or a quoted pattern with * and ?")
    add_flag(add, "--reason", required=True, type=reason)
    add_flag(add, "--gate", choices=_GATES, help="default: by the id")
    add_flag(add, "--engine", default=NATIVE, metavar="NAME", help="default: %(default)s")
    add_flag(add, "--device", choices=DEVICES[1:], default="", help="default: any")
    add_flag(add, "--shows", default="", metavar="WORDS", help="excuse only a verdict that holds these words")

    text = "withdraw a declaration"
    remove = changes.add_parser("remove", help=text, description=text)
    remove.set_defaults(act=_remove)
    add_baselines(remove)
    remove.add_argument("cases", metavar="CASE")


def _add(args: argparse.Namespace, store: BaselineStore) -> int:
    gate: Any = args.gate or next((gate for word, gate in _GATE_WORDS.items() if word in args.cases), "outputs")
    new = KnownFailure(args.cases, args.reason, gate, args.engine, args.device, args.shows)
    if new.names_no_case:
        raise OptionError(f"{args.cases} is not a case id; `pytest --collect-only -q` lists some")
    path = change_known(store.folder, lambda old: [*(x for x in old if replace(x, reason=new.reason) != new), new])
    print(printable(f"{known_in_words(new)}\nwrote {path}"))
    return 0


def _remove(args: argparse.Namespace, store: BaselineStore) -> int:
    if not (gone := [each for each in read_known(store.folder) if each.cases == args.cases]):
        raise OptionError(f"{args.cases} is not declared; `gaudi-models baselines list` shows what is")
    change_known(store.folder, lambda old: [each for each in old if each not in gone])
    print(printable("\n".join(f"removed {known_in_words(each)}" for each in gone)))
    return 0
