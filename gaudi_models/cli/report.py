"""Write a saved run's page, summary and JUnit file again, against an earlier run of your choice."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from gaudi_models.cli.parsing import add_flag


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", nargs="?", default="reports", metavar="RUN", help="a run.json, or its folder")
    add_flag(parser, "--earlier", metavar="RUN", help="default: the latest like it in the history")
    add_flag(parser, "--report_dir", metavar="DIR", help="default: beside the run")


def run(args: argparse.Namespace, words: Sequence[str]) -> int:
    from gaudi_models.triage.report.run import read_run
    from gaudi_models.triage.report.writing import render_report

    path = Path(args.run)
    saved, earlier = read_run(path), read_run(Path(args.earlier)) if args.earlier else None
    home = path if path.is_dir() else path.parent
    print(f"wrote {render_report(Path(args.report_dir or home), saved, earlier, home)}")
    return 0
