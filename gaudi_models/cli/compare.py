"""Set two runs side by side in accuracy and speed, as Markdown. Exits with 1 if B is worse, and 2 if unsure."""

import argparse
from collections.abc import Sequence
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for name in ("a", "b"):
        parser.add_argument(name, metavar=name.upper(), help="a run.json, or its folder")


def run(args: argparse.Namespace, words: Sequence[str]) -> int:
    from gaudi_models.report.run_file import read_run
    from gaudi_models.report.side_by_side import SideBySide

    both = SideBySide.of(read_run(Path(args.a)), read_run(Path(args.b)))
    print(both.markdown())
    return both.exit_status
