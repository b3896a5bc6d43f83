"""Write a saved run's page, summary and JUnit file again, or merge the runs of several shards into one report."""

import argparse
import contextlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from gaudi_models.base.files import printable
from gaudi_models.cli.parsing import add_flag
from gaudi_models.errors import GaudiModelsError, OptionError
from gaudi_models.report.folder import PAGE, RUN_FILE, claimed
from gaudi_models.report.judged import closing_lines
from gaudi_models.report.merging import merged
from gaudi_models.report.run_file import read_run
from gaudi_models.report.writing import finish_report, opened_report, render_report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="*", default=["reports"], metavar="RUN", help="a run.json, or its folder")
    add_flag(parser, "--earlier", metavar="RUN", help="default: the latest like it in the history")
    add_flag(parser, "--report_dir", metavar="DIR", help="default: beside the run")
    add_flag(parser, "--merge", action="store_true", help="the runs are shards; exit as the whole run would")


def run(args: argparse.Namespace, words: Sequence[str]) -> int:
    if args.merge:
        return _merge(args)
    if len(args.runs) > 1:
        raise OptionError("several runs need --merge; `compare` shows two side by side")
    path = Path(args.runs[0])
    saved, earlier = read_run(path), read_run(Path(args.earlier)) if args.earlier else None
    with claimed(Path(args.report_dir or _home(path))) as folder:
        if (folder / RUN_FILE).exists() and read_run(folder).started != saved.started:
            raise OptionError(f"{folder} holds the report of another run; name another --report-dir")
        print(f"wrote {render_report(folder, saved, earlier, _home(path))}")
    print(printable("\n".join(closing_lines(saved))))
    return 2 if saved.problems else 0


def _merge(args: argparse.Namespace) -> int:
    wanted = Path(args.report_dir or "reports")
    if any(wanted.resolve() == _home(Path(name)).resolve() for name in args.runs):
        raise OptionError(f"{wanted} holds one of the shards; name another --report-dir")
    with contextlib.ExitStack() as held:
        try:  # it may be the run that the next step replaces
            earlier = read_run(Path(args.earlier)) if args.earlier else None
        finally:
            folder = held.enter_context(opened_report(wanted))
        parts, unread = {}, []
        for name in args.runs:
            try:
                parts[name] = read_run(Path(name))
            except GaudiModelsError as error:  # another shard may hold a regression
                unread.append(str(error))
        if not parts:
            raise GaudiModelsError(unread[0])
        whole = merged(parts)
        whole = finish_report(folder, replace(whole, troubles=whole.troubles + unread), earlier)
    print(f"{whole.verdict}: {len(whole.results)} results; report: {folder / PAGE}")
    print(printable("\n".join(closing_lines(whole))))
    return whole.exit_status


def _home(path: Path) -> Path:
    return path if path.is_dir() else path.parent
