"""Write a saved run's page, summary and JUnit file again, or merge the runs of several shards into one report."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from gaudi_models.cli.parsing import add_flag
from gaudi_models.errors import OptionError

_EXIT_STATUSES = {"passed": 0, "failed": 1}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="*", default=["reports"], metavar="RUN", help="a run.json, or its folder")
    add_flag(parser, "--earlier", metavar="RUN", help="default: the latest like it in the history")
    add_flag(parser, "--report_dir", metavar="DIR", help="default: beside the run")
    add_flag(parser, "--merge", action="store_true", help="the runs are shards; exit as the whole run would")


def run(args: argparse.Namespace, words: Sequence[str]) -> int:
    from gaudi_models.triage.report.merging import merged
    from gaudi_models.triage.report.run import read_run
    from gaudi_models.triage.report.writing import render_report, write_report

    runs = {name: read_run(Path(name)) for name in args.runs}
    earlier, path = read_run(Path(args.earlier)) if args.earlier else None, Path(args.runs[0])
    if args.merge:
        folder, homes = Path(args.report_dir or "reports"), map(_home, map(Path, runs))
        if any(folder.resolve() == home.resolve() for home in homes):
            raise OptionError(f"{folder} holds one of the shards; name another --report-dir")
        whole = merged(runs)
        print(f"{whole.verdict}: {len(whole.results)} results; wrote {write_report(folder, whole, earlier)}")
        return _EXIT_STATUSES.get(whole.verdict, 2)
    if len(runs) > 1:
        raise OptionError("several runs need --merge; `compare` shows two side by side")
    print(f"wrote {render_report(Path(args.report_dir or _home(path)), runs[args.runs[0]], earlier, _home(path))}")
    return 0


def _home(path: Path) -> Path:
    return path if path.is_dir() else path.parent
