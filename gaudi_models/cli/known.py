"""`baselines known`: declare known failures, and withdraw them."""

import argparse
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from gaudi_models.base.files import printable
from gaudi_models.base.options import EMULATED
from gaudi_models.cli.parsing import add_baselines, add_flag, reason
from gaudi_models.devices.choosing import DEVICES
from gaudi_models.engines.protocol import NATIVE
from gaudi_models.errors import OptionError
from gaudi_models.report.folder import RUN_FILE
from gaudi_models.report.run_file import read_run
from gaudi_models.suite.results import Run, Status
from gaudi_models.suite.store.folder import BaselineStore
from gaudi_models.suite.store.known import KnownFailure, change_known, read_known
from gaudi_models.suite.store.seen import Fault, faults_in

_REPORTS = Path("reports")
_GATES = ("outputs", "lm-eval", "training", "throughput", "cost", "segmentation")
_GATE_WORDS = {"-rows": "lm-eval", "-train": "training", "clipseg-": "segmentation"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    changes = parser.add_subparsers(dest="change", required=True)
    text = "excuse these cases while they fail as they did; they go red once they pass"
    add = changes.add_parser("add", help=text, description=text)
    add.set_defaults(act=_add)
    add_baselines(add)
    add.add_argument("cases", metavar="CASE", help="a case id, or a quoted pattern with * and ?")
    add_flag(add, "--reason", required=True, type=reason)
    add_flag(add, "--gate", choices=_GATES, help="default: by the id")
    add_flag(add, "--engine", metavar="NAME", help=f"default: the one that a models file gave the case, or {NATIVE}")
    add_flag(add, "--device", choices=DEVICES[1:], default="", help="default: any")
    add_flag(add, "--shows", default="", metavar="WORDS", help="excuse only the finding that holds these words")
    add_flag(add, "--run", metavar="RUN", help="a run.json that shows the failure, or its folder (default: reports)")

    text = "withdraw a declaration"
    remove = changes.add_parser("remove", help=text, description=text)
    remove.set_defaults(act=_remove)
    add_baselines(remove)
    remove.add_argument("cases", metavar="CASE")
    add_flag(remove, "--shows", metavar="WORDS", help="only the one that was declared with these words")


def _add(args: argparse.Namespace, store: BaselineStore) -> int:
    gate: Any = args.gate or next((gate for word, gate in _GATE_WORDS.items() if word in args.cases), "outputs")
    new = KnownFailure(args.cases, args.reason, gate, args.engine or NATIVE, args.device, args.shows)
    if new.names_no_case:
        raise OptionError(f"{args.cases} is not a case id; `pytest --collect-only -q --model=M` lists some")
    place = Path(args.run or _REPORTS / RUN_FILE)
    run = read_run(place) if args.run or place.exists() else None
    if run and not args.engine:
        new = replace(new, engine=_listed_engine(args.cases, run))
    failed = _failures(new, run) if run else {}
    seen = {case: named for case, faults in failed.items() if (named := _meant(new, faults))}
    if args.run and not seen:
        raise OptionError(f"{place} shows no such failure of {args.cases}")

    def declare(old: list[KnownFailure]) -> list[KnownFailure]:
        same = [each for each in old if replace(each, reason=new.reason, seen={}) == new]
        earlier = same[0].seen if same else {}
        return [*(each for each in old if each not in same), replace(new, seen=earlier | seen)]

    path, lines = change_known(store.folder, declare), [str(new)]
    for case, faults in failed.items():
        lines += [
            f"  {case}: {each}{'' if each in seen.get(case, ()) else ', not by this declaration'}" for each in faults
        ]
    if not seen:
        lines.append(f"  {place} does not show it, so a case that has no size yet is held to its first run")
    print(printable("\n".join([*lines, f"wrote {path}"])))
    return 0


def _listed_engine(cases: str, run: Run) -> str:
    failed = [each for each in run.results if each.status is Status.REGRESSION and fnmatchcase(each.id, cases)]
    if len(engines := sorted({each.engine for each in failed} - {"", run.engine})) > 1:
        raise OptionError(f"{cases} fails on the engines {' and '.join(engines)}; name one with --engine")
    return engines[0] if engines else NATIVE


def _failures(known: KnownFailure, run: Run) -> dict[str, list[Fault]]:
    """Of the cases that `known` covers."""
    failed = {}
    for result in run.results:
        gates, device = (result.gate, result.evidence.gate), EMULATED if "emulated_card" in result.axes else run.device
        covered = any(
            known.covers(result.id, gate, result.engine or run.engine, result.device or device) for gate in gates
        )
        if covered and result.status in (Status.REGRESSION, Status.KNOWN):
            failed[result.id] = faults_in(result.evidence, result.summary)
    return failed


def _meant(known: KnownFailure, faults: list[Fault]) -> list[Fault]:
    return known.named_in(faults) if known.shows else faults


def _remove(args: argparse.Namespace, store: BaselineStore) -> int:
    def is_named(known: KnownFailure) -> bool:
        return known.cases == args.cases and args.shows in (None, known.shows)

    if not (gone := list(filter(is_named, read_known(store.folder)))):
        raise OptionError(f"{args.cases} is not declared; `gaudi-models baselines list` shows what is")
    change_known(store.folder, lambda old: [each for each in old if not is_named(each)])
    print(printable("\n".join(f"removed {each}" for each in gone)))
    return 0
