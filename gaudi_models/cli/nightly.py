"""Run a night on Gaudi: the contract tests, then accuracy, then throughput. Other options go to pytest."""

import argparse
import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from gaudi_models.base.options import EMULATED, GAUDI_DEVICES
from gaudi_models.cli.parsing import add_flag, add_switch, at_least
from gaudi_models.devices.choosing import device_count
from gaudi_models.devices.launch import threads_for
from gaudi_models.report.folder import mark_before_pytest
from gaudi_models.suite.cases.timing import CHOOSING_FLAGS, TIMING_FLAGS, duration

_PACKAGE = Path(__file__).parents[1]
_STAGES = ("contract", "accuracy", "throughput")
_ACCURACY_SHARE = 0.8  # of what the contract tests leave of the budget
_LEAST_SHARE = 0.1  # of the whole budget, for a stage whose forerunners have overrun
_OF_TIMING = {**TIMING_FLAGS, "--sizes": CHOOSING_FLAGS["--sizes"]}
_REPORT_SECONDS = 5
_VERDICTS = ("passed", "FAILED", "could not tell")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flag(parser, "--device", choices=GAUDI_DEVICES, default="hpu", help="default: hpu")
    add_flag(parser, "--budget", type=duration, metavar="TIME", help="run the most telling cases that fit, as in 2h")
    add_switch(parser, "--plan", "print what would run, on how many cards and for how long")
    add_switch(parser, "--full", "add the published checkpoints")
    add_flag(parser, "--workers", type=at_least(1), metavar="N", help="cases at a time (default: one for each card)")
    add_flag(parser, "--reports", metavar="DIR", default="reports", help="holds each stage's report (default: reports)")
    for flag, settings in _OF_TIMING.items():  # pytest reads their values.
        add_flag(parser, flag, metavar=settings["metavar"], help=settings["help"])


def run(args: argparse.Namespace, words: Sequence[str]) -> int:
    started, statuses = time.monotonic(), {}
    for stage in _STAGES:
        mark_before_pytest([*_reports(args, stage), *args.pytest_words, *(["--plan"] if args.plan else [])])
    for stage in _STAGES:
        print(f"\n# {stage.capitalize()}", flush=True)
        command = [
            sys.executable,
            "-m",
            "pytest",
            *_words(args, stage),
            *_budget(args, stage, time.monotonic() - started),
        ]
        statuses[stage] = status if (status := _wait_for(command)) in (0, 1) else 2
    if not args.plan:
        print(f"\n# The night took {(time.monotonic() - started) / 60:.0f} min")
        for stage, status in statuses.items():
            print(f"{stage:<11} {_VERDICTS[status]:<15} {_folder(args, stage)}")
    return 1 if 1 in statuses.values() else max(statuses.values())


def _words(args: argparse.Namespace, stage: str) -> list[str]:
    larger = "small,full" if args.full else "small"
    own = ["-p", "gaudi_models.plugin", "--rootdir=.", str(_PACKAGE / "contract"), str(_PACKAGE / "plugin/gates.py")]
    words = [*own, "--nightly", "--device", args.device, *_reports(args, stage), *(["--plan"] if args.plan else [])]
    if stage == "contract":  # They all run, whatever part of the cases was chosen.
        return [*words, "--gate", "contract", *args.pytest_words, "-k", "", "--shard", "1/1"]
    if stage == "accuracy":
        gates = ["--gate", "outputs,lm-eval,training,segmentation", "--tier", f"tiny,{larger}"]
        return [*words, *gates, "-n", str(args.workers or _usual_workers(args.device)), *args.pytest_words]
    timing = [f"{flag}={value}" for flag in _OF_TIMING if (value := getattr(args, flag.lstrip("-")))]
    tiers = "tiny" if args.device == EMULATED else larger  # The emulator's counts do not depend on a model's size.
    return [*words, "--gate", "throughput", "--tier", tiers, "--propose-thresholds", *timing, *args.pytest_words]


def _budget(args: argparse.Namespace, stage: str, spent: float) -> list[str]:
    if not args.budget or stage == "contract":
        return []
    left = args.budget - spent
    if args.plan and stage == "throughput":
        left *= 1 - _ACCURACY_SHARE
    seconds = max(left * (_ACCURACY_SHARE if stage == "accuracy" else 1), _LEAST_SHARE * args.budget)
    return [f"--budget={seconds:.1f}s"]


def _usual_workers(device: str) -> int:
    cards = device_count(device) or 1
    return min(cards, threads_for(ranks=1)) if device == EMULATED else cards


def _folder(args: argparse.Namespace, stage: str) -> str:
    return os.path.join(args.reports, f"{args.device}-{stage}")


def _reports(args: argparse.Namespace, stage: str) -> list[str]:
    return [f"--report-dir={_folder(args, stage)}", f"--junitxml={_folder(args, stage)}.xml"]


def _wait_for(command: Sequence[str]) -> int:
    """An interrupted pytest is left to write its report. Ctrl-C has reached it too, and a SIGTERM may not have."""
    with subprocess.Popen(command) as process:
        try:
            return process.wait()
        except KeyboardInterrupt:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_REPORT_SECONDS)
            process.terminate()
            process.wait()
            raise
