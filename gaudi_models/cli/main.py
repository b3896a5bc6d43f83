import argparse
import contextlib
import io
import logging
import os
import select
import sys
import traceback
from collections.abc import Sequence

from gaudi_models import __version__
from gaudi_models.base.files import printable
from gaudi_models.base.garbage import spare_the_collector
from gaudi_models.base.progress import keep_bars_out_of_logs
from gaudi_models.cli import (
    baselines,
    check,
    compare,
    doctor,
    evaluate,
    generate,
    nightly,
    report,
    segment,
    signoff,
    trace,
    triage,
)
from gaudi_models.cli.outputs import check_outputs
from gaudi_models.cli.parsing import Parser
from gaudi_models.devices.launch import interrupted_by_sigterm, launched_world_size
from gaudi_models.errors import GaudiModelsError, first_line, is_out_of_memory, keep_secret, without_secrets

_COMMANDS = {
    "check": check,
    "nightly": nightly,
    "generate": generate,
    "eval": evaluate,
    "segment": segment,
    "signoff": signoff,
    "baselines": baselines,
    "doctor": doctor,
    "trace": trace,
    "triage": triage,
    "report": report,
    "compare": compare,
}


def build_parser() -> argparse.ArgumentParser:
    parser = Parser(
        prog="gaudi-models",
        description="Run LLMs on Gaudi, CPU and CUDA, and check that they are right.",
        epilog="Exit status: 0 passed, 1 regression, 2 could not run.",
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        module.add_arguments(
            commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None:
        spare_the_collector()
    words = list(sys.argv[1:] if argv is None else argv)
    for before, word in zip(["", *words], words, strict=False):
        keep_secret(word if before == "--token" else word.partition("--token=")[2])
    own = triage.split(words)[0] if words[:1] == ["triage"] else words
    # To git bisect, 2 means a bad commit, and that goes for a flag that an old commit does not know too.
    could_not_run = triage.GIT_BISECT_SKIP if words[:1] == ["triage"] and "--bisect" in own else 2
    try:
        status = _run(_parsed(own), words)
    except SystemExit as stop:
        raise SystemExit(could_not_run if stop.code == 2 else stop.code) from None
    return could_not_run if status == 2 else status


def _parsed(words: Sequence[str]) -> argparse.Namespace:
    if words[:1] != ["nightly"]:
        return build_parser().parse_args(words)
    args, others = build_parser().parse_known_args(words)
    return argparse.Namespace(**vars(args), pytest_words=others)


def _run(args: argparse.Namespace, words: Sequence[str]) -> int:
    _show_warnings()
    keep_bars_out_of_logs()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model writes any script, whatever the terminal's
    try:
        check_outputs(args)
        # A launcher's rank may be inside a collective, where Python sees no signal, and it has nothing to clean up.
        with interrupted_by_sigterm() if launched_world_size() == 1 else contextlib.nullcontext():
            status = _COMMANDS[args.command].run(args, words)
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        is_unread = _leave_closed_pipes()
        if isinstance(error, GaudiModelsError):
            message = str(error)
        elif is_unread and isinstance(error, BrokenPipeError):
            message = "the pipe was closed before the command had written all its output"
        elif is_out_of_memory(error):
            message = f"out of memory; lower the batch size or the lengths, or add ranks ({first_line(error)})"
        else:
            message = f"unexpected\n{traceback.format_exc().rstrip()}"
        print(printable(without_secrets(f"error: {message}")), file=sys.stderr)
        return 2  # Python's own 1 would read as a regression


def _leave_closed_pipes() -> bool:
    """Returns whether the output's reader has gone, as `head` does. Another write would change the exit status."""
    streams = select.poll()
    for descriptor in (1, 2):
        streams.register(descriptor, 0)
    closed = [descriptor for descriptor, events in streams.poll(0) if events & select.POLLERR]
    for descriptor in closed:
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    return bool(closed)


def _show_warnings() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(levelname)s: %(message)s"))
    logger = logging.getLogger("gaudi_models")
    logger.handlers, logger.propagate = [handler], False
