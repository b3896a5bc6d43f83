"""Record, list, diff, accept, prune and import baselines, and declare known failures. No accelerator is needed."""

import argparse
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from gaudi_models.base.files import printable
from gaudi_models.cli import known
from gaudi_models.cli.parsing import add_baselines, add_eval_data, add_flag, add_switch, reason
from gaudi_models.errors import GaudiModelsError, OptionError
from gaudi_models.report.folder import RUN_FILE
from gaudi_models.report.run_file import read_run
from gaudi_models.suite.cases.chosen import SPEC_FLAGS, specs_from
from gaudi_models.suite.cases.platform import PLATFORM_FLAGS
from gaudi_models.suite.samples.specs import NAMED, TIERS, TINY, ModelSpec
from gaudi_models.suite.store.folder import BaselineStore
from gaudi_models.suite.upkeep import importing
from gaudi_models.suite.upkeep.accepting import accept
from gaudi_models.suite.upkeep.differences import folder_differences, run_differences
from gaudi_models.suite.upkeep.listing import list_baselines
from gaudi_models.suite.upkeep.stale import find_stale, prune

_GATES = ("outputs", "lm-eval", "training")
_PATTERN = "a case id, or a quoted pattern with * and ?"

Action = Callable[[argparse.Namespace, BaselineStore], int]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def add(group: argparse._SubParsersAction, name: str, action: Action, text: str) -> argparse.ArgumentParser:
        one = group.add_parser(name, help=text, description=text)
        one.set_defaults(act=action)
        add_baselines(one)
        return one

    actions = parser.add_subparsers(dest="action", required=True)
    record = add(actions, "record", _record, "from transformers; a model too large for memory is run from the disk")
    which = record.add_mutually_exclusive_group(required=True)
    add_flag(which, "--tier", choices=TIERS)
    add_flag(which, "--model", metavar="M", help="a hub name or a folder")
    add_flag(record, "--only", nargs="+", metavar="NAME", help="these checkpoints of the tier, such as qwen2-full_7b")
    add_flag(record, "--gate", choices=_GATES, help="default: each gate that has a case for the checkpoint")
    for flag in ("--trust_remote_code", "--label", "--tasks", "--num_fewshot"):
        add_flag(record, flag, **SPEC_FLAGS[flag])
    add_flag(record, "--eval_drop", **PLATFORM_FLAGS["--eval_drop"])
    add_eval_data(record)

    add(actions, "list", _list, "everything that is stored, and what of it is stale")
    diff = add(actions, "diff", _diff, "from the stored baselines to a run's timings, or to another baselines folder")
    diff.add_argument("other", nargs="?", default="reports", metavar="RUN_OR_FOLDER", help="default: reports")
    accepting = add(actions, "accept", _accept, "take a run's timings of these cases as their thresholds")
    accepting.add_argument("cases", nargs="+", metavar="CASE", help=_PATTERN)
    add_flag(accepting, "--reason", required=True, type=reason, help="stored beside them")
    add_flag(accepting, "--run", default="reports", metavar="RUN", help="a run.json, or its folder (default: reports)")
    add_switch(add(actions, "prune", _prune, "remove what no case can use any more"), "--dry_run", "only list it")
    add(actions, "import", _import, "optimum-habana's baseline JSON, as throughput thresholds").add_argument("file")

    known.add_arguments(actions.add_parser("known", help="known failures"))


def run(args: argparse.Namespace, words: Sequence[str]) -> int:
    folder = Path(args.baselines)
    if args.action in ("list", "diff", "prune") and not folder.is_dir():
        raise GaudiModelsError(f"there is no baselines folder {folder}; name one with --baselines")
    return args.act(args, BaselineStore(folder))


def _print(lines: Iterable[object], otherwise: str = "") -> int:
    print(printable("\n".join(map(str, lines)) or otherwise))
    return 0


def _list(args: argparse.Namespace, store: BaselineStore) -> int:
    return _print([*list_baselines(store), *(f"stale: {each}" for each in find_stale(store))], "Nothing is stored.")


def _diff(args: argparse.Namespace, store: BaselineStore) -> int:
    other = Path(args.other)
    if other.is_dir() and not (other / RUN_FILE).exists():
        return _print(folder_differences(store, BaselineStore(other)), "The two folders hold the same baselines.")
    return _print(run_differences(store, read_run(other)), "That run timed nothing, and only timings can be accepted.")


def _accept(args: argparse.Namespace, store: BaselineStore) -> int:
    return _print(accept(store, read_run(Path(args.run)), args.cases, args.reason))


def _prune(args: argparse.Namespace, store: BaselineStore) -> int:
    stale = find_stale(store) if args.dry_run else prune(store)
    return _print((f"{'would remove' if args.dry_run else 'removed'} {each}" for each in stale), "Nothing is stale.")


def _import(args: argparse.Namespace, store: BaselineStore) -> int:
    imported, left_out = importing.read_optimum_habana(Path(args.file))
    lines = [f"wrote {len(imported.figures)} figures to {importing.add_imported(store, imported)}"]
    return _print(lines + [f"left out {count} of {test}, a workload not run here" for test, count in left_out.items()])


def _record(args: argparse.Namespace, store: BaselineStore) -> int:
    from gaudi_models.suite.cases.selection import has_eval_case
    from gaudi_models.suite.reference.stored import record_outputs, record_scores, record_training

    status = 0
    for spec in _specs(args):
        try:
            checkpoint = spec.files()
            if args.gate in (None, "outputs"):
                print(f"wrote {store.keep(spec.name, record_outputs(spec, checkpoint))}", flush=True)
            if args.gate == "lm-eval" or (args.gate is None and has_eval_case(spec)):
                scores = record_scores(spec, checkpoint, args.eval_data, args.eval_drop or 0.0)
                print(f"wrote {store.keep(spec.name, scores)}", flush=True)
            if args.gate == "training" or (args.gate is None and spec in TINY.values()):
                if checkpoint.quantization:
                    print(f"left out {spec.name}: a quantised model is not trained")
                else:
                    print(f"wrote {store.keep(spec.name, record_training(spec, checkpoint))}", flush=True)
        except GaudiModelsError as error:  # one gated checkpoint does not cost the others their baselines
            print(f"error: {spec.name}: {error}", file=sys.stderr)
            status = 2
    return status


def _specs(args: argparse.Namespace) -> list[ModelSpec]:
    if args.model and args.only:
        raise OptionError("--only chooses within a --tier")
    if custom := specs_from(args):
        return custom
    named = {
        spec.name: spec for spec in NAMED.values() if spec.tier == args.tier and not (spec.segments or spec.is_unstored)
    }
    if unknown := [name for name in args.only or () if name not in named]:
        raise OptionError(f"--only: the {args.tier} tier has no {unknown[0]}; it has {', '.join(named)}")
    if args.only:
        return [named[name] for name in args.only]
    for name in (name for name, spec in named.items() if spec.is_opt_in):
        print(f"left out {name}: it takes terabytes of disk, so name it with --only")
    return [spec for spec in named.values() if not spec.is_opt_in]
