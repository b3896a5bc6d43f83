"""What `eval` and `signoff` share: naming a baselines folder asks for a gate, and the output ends with its verdict."""

import argparse
from pathlib import Path
from typing import Any

from gaudi_models.base.files import printable
from gaudi_models.cli.parsing import add_flag
from gaudi_models.errors import OptionError
from gaudi_models.suite.results import Outcome


class _AsksForGate(argparse.Action):
    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        namespace.baselines, namespace.gated = values, True


def add_gate_flag(group: Any) -> None:
    text = "exit with 2 unless this folder's baseline judges the run (default: baselines, where it can)"
    add_flag(group, "--baselines", metavar="DIR", default="baselines", action=_AsksForGate, help=text)
    group.set_defaults(gated=False)


def require_baselines(args: argparse.Namespace) -> None:
    """Before the work, which may take hours."""
    if args.gated and not (args.baselines and Path(args.baselines).is_dir()):
        raise OptionError(f"--baselines: there is no folder {args.baselines}")


def print_verdict(outcome: Outcome, rows: str) -> None:
    """`rows` says what a row is."""
    judged = outcome.evidence.judged
    left = f"{judged.rows_left} rows and {judged.steps_left} steps" if judged.rows_left else "no row"
    lines = [
        f"{outcome.details}\n\n{outcome.status.value}: {outcome.summary}".strip(),
        f"Judged: {judged.rows} rows and {judged.steps} steps. A row is {rows}.",
        "; ".join([f"Not judged: {left}", *judged.reasons]) + ".",
    ]
    print(printable("\n".join(lines)))
