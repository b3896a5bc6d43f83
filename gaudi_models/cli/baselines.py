"""Record baselines from the transformers reference. No accelerator is needed."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from gaudi_models.cli.parsing import add_baselines, add_eval_data, add_flag
from gaudi_models.errors import GaudiModelsError, OptionError
from gaudi_models.suite.subjects import SUBJECTS, TIERS, Subject, custom_subject

_GATES = ("outputs", "lm-eval")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True)
    record = actions.add_parser("record", help="a model too large for this host's memory runs layer by layer")
    which = record.add_mutually_exclusive_group(required=True)
    add_flag(which, "--tier", choices=TIERS)
    add_flag(which, "--model", metavar="M", help="a hub name or a folder")
    add_flag(record, "--only", nargs="+", metavar="NAME", help="these checkpoints of the tier, such as qwen2-full_7b")
    add_flag(record, "--gate", choices=_GATES, help="default: each gate that has a case for the checkpoint")
    add_baselines(record)
    add_eval_data(record)


def run(args: argparse.Namespace, words: Sequence[str]) -> int:
    from gaudi_models.suite.references import record_outputs, record_scores
    from gaudi_models.suite.selection import has_eval_case
    from gaudi_models.suite.store import BaselineStore

    store, status = BaselineStore(Path(args.baselines)), 0
    for subject in _subjects(args):
        try:
            checkpoint = subject.checkpoint()
            if args.gate != "lm-eval":
                print(f"wrote {store.write(subject.name, record_outputs(subject, checkpoint))}", flush=True)
            if args.gate == "lm-eval" or (args.gate is None and has_eval_case(subject)):
                scores = record_scores(subject, checkpoint, args.eval_data)
                print(f"wrote {store.write(subject.name, scores)}", flush=True)
        except GaudiModelsError as error:  # one gated checkpoint does not cost the others their baselines
            print(f"error: {subject.name}: {error}", file=sys.stderr)
            status = 2
    return status


def _subjects(args: argparse.Namespace) -> list[Subject]:
    if args.model:
        if args.only:
            raise OptionError("--only chooses within a --tier")
        return [custom_subject(args.model)]
    known = {subject.name: subject for subject in SUBJECTS[args.tier]}
    if unknown := [name for name in args.only or () if name not in known]:
        raise OptionError(f"--only: the {args.tier} tier has no {unknown[0]}; it has {', '.join(known)}")
    return [known[name] for name in args.only or known]
