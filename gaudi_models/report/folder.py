"""A report's folder: its lock, the files in it that are ours, and what they say until a run has finished.

Only the standard library is imported, so that the Makefile can run this before it builds an environment.
"""

import argparse
import contextlib
import fcntl
import html
import itertools
import json
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import datetime, timezone
from pathlib import Path

from gaudi_models.base.files import printable, read_json, write_atomically
from gaudi_models.errors import UNFINISHED, GaudiModelsError, first_line, without_secrets

RUN_FILE, JUNIT, SUMMARY, PAGE = "run.json", "junit.xml", "summary.md", "report.html"
RUN_FORMAT, RUN_VERSION = "gaudi-models/run", 2
MARK = "<!-- Written by gaudi-models, whose next run replaces it. -->"

_NOTHING_JUDGED = "Judged: 0 cases, 0 rows, 0 steps."
# A file with no mark is known by its layout, as are all those that came with a run of version 1.
_SIGNS = {
    RUN_FILE: rf'"format":\s*"{RUN_FORMAT}"|\A[\s{{]*"[^,]{{0,28}}\Z',  # or cut off before the format's name ends
    JUNIT: rf"{MARK}|\A<\?xml version='1.0' encoding='[^']+'\?>\n<testsuites>\n  <testsuite name=\"\S+ on \S",
    SUMMARY: rf"\A## Not finished\n\n    {UNFINISHED}|\A## .+\n\n\| new \| known \| fixed \| infrastructure \|",
    PAGE: rf'{MARK}|<a class="tile is-infrastructure ',
}


def now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="milliseconds")


@contextlib.contextmanager
def claimed(wanted: Path) -> Iterator[Path]:
    """Locks the folder. A run that finds it in use takes one inside it."""
    with contextlib.ExitStack() as held:
        for folder in itertools.chain([wanted], (wanted / f"beside-{number}" for number in itertools.count(1))):
            try:
                folder.mkdir(parents=True, exist_ok=True)
                fcntl.flock(held.enter_context((folder / ".lock").open("a")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                continue
            except OSError:
                pass  # writing the report names the cause, and the run's verdicts still count
            break
        yield folder


def write_each(folder: Path, writers: Mapping[str, Callable[[Path], None]]) -> None:
    """Writes every file that it can, so that one in the way leaves no other stale. Then raises for the rest."""
    problems = []
    for name, write in writers.items():
        try:
            _require_ours(folder / name)
            write(folder / name)
        except GaudiModelsError as error:
            problems.append(str(error))
        except Exception as error:  # no fault in a report may cost a run its verdicts
            problems.append(f"cannot write {folder / name}: {first_line(error)}")
    if problems:
        raise GaudiModelsError("; ".join(problems))


def _require_ours(path: Path) -> None:
    text = path.read_text("utf-8", errors="replace") if path.is_file() else ""
    if text.strip("{ \n") and not re.search(_SIGNS[path.name], text):
        raise GaudiModelsError(f"{path} was not written by gaudi-models; move it, or name another --report-dir")


def mark_unfinished(folder: Path, why: str = "") -> None:
    """Takes the last run's verdict out of every file. The history keeps that run."""
    words = _unfinished_words(why)
    summary = f"## Not finished\n\n    {words}\n\n{_NOTHING_JUDGED}\n"
    page = f'<!doctype html>\n{MARK}\n<meta charset="utf-8">\n<title>not finished</title>\n<h1>Not finished</h1>\n'
    page += f"<p>{html.escape(words)}</p>\n<p>{_NOTHING_JUDGED}</p>\n"
    writers: dict[str, Callable[[Path], None]] = {
        JUNIT: lambda path: mark_junit_unfinished(path, why),
        RUN_FILE: _mark_run_unfinished,
        SUMMARY: lambda path: write_atomically(path, summary),
        PAGE: lambda path: write_atomically(path, page),
    }
    write_each(folder, writers)


def mark_junit_unfinished(path: Path, why: str = "") -> None:
    if path.is_fifo() or path.is_char_device():  # a pipe holds no earlier run, and takes one document
        return
    error = f'<error type="not finished" message="{html.escape(_unfinished_words(why))}" />'
    lines = (
        f'<?xml version="1.0" encoding="utf-8"?>\n{MARK}\n<testsuites>',
        '  <testsuite name="gaudi-models" tests="1" failures="0" errors="1" skipped="0">',
        f'    <testcase classname="run" name="the whole run">{error}</testcase>',
        f"    <system-out>{_NOTHING_JUDGED}</system-out>",
        "  </testsuite>\n</testsuites>\n",
    )
    write_atomically(path, "\n".join(lines))


def _unfinished_words(why: str) -> str:
    return printable(" ".join(without_secrets(f"{UNFINISHED} {why}").split()))


def _mark_run_unfinished(path: Path) -> None:
    """A run that is unfinished already stays, for --resume."""
    with contextlib.suppress(GaudiModelsError):
        if isinstance(last := read_json(path), dict) and last.get("interrupted") is True:
            return
    empty = {"started": now(), "seconds": 0, "device": "", "engine": "", "software": {}, "results": []}
    run = {"format": RUN_FORMAT, "version": RUN_VERSION, **empty, "interrupted": True}
    write_atomically(path, json.dumps(run) + "\n")


def mark_before_pytest(words: Sequence[object]) -> None:
    """`words` are the options of a pytest that is about to start. It meets any trouble again, and then names it."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--report-dir")
    parser.add_argument("--junitxml", "--junit-xml", type=junit_path)
    parser.add_argument("--earlier", default="")
    parser.add_argument("--collect-only", "--co", "--help", "--plan", action="store_true", dest="only_lists")
    with contextlib.suppress(argparse.ArgumentError, GaudiModelsError):
        args = parser.parse_known_args(list(map(str, words)))[0]
        if args.only_lists or not args.report_dir:
            return
        with contextlib.suppress(GaudiModelsError), claimed(Path(args.report_dir)) as folder:
            # pytest has yet to read the run that it is to report against.
            if not args.earlier or Path(args.earlier).resolve() not in (
                folder.resolve(),
                (folder / RUN_FILE).resolve(),
            ):
                mark_unfinished(folder)
        if args.junitxml:
            mark_junit_unfinished(args.junitxml)


def junit_path(named: str) -> Path:
    """As pytest reads --junitxml."""
    return Path(os.path.expanduser(os.path.expandvars(named))).absolute()


if __name__ == "__main__":
    mark_before_pytest(sys.argv[1:])
