"""Judge an engine on a cover of the matrix, or a recording, against a reference computed on the spot."""

import argparse
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from gaudi_models.checkpoint import Checkpoint
from gaudi_models.cli.parsing import add_device, add_flag, add_gaudi_flags, at_least, read_target
from gaudi_models.devices import require_devices
from gaudi_models.engines.flags import ENGINE_FLAGS, read_engine
from gaudi_models.engines.recording import read_recording
from gaudi_models.errors import OptionError
from gaudi_models.files import prepare_folder
from gaudi_models.generation.text import load_tokenizer
from gaudi_models.suite.case import WORLD_SIZES, Case
from gaudi_models.suite.outcome import Outcome, Status, exit_status
from gaudi_models.suite.selection import check_cases
from gaudi_models.suite.subjects import custom_subject
from gaudi_models.suite.target import Target
from gaudi_models.triage.report.run import Result
from gaudi_models.triage.report.writing import finished_run, write_report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flag(parser, "--model", "--model_name_or_path", required=True, metavar="M", help="a hub name or a folder")
    add_flag(parser, "--recorded", metavar="FILE", help="judge this recording of the model, and run no engine")
    for flag, settings in ENGINE_FLAGS.items():
        add_flag(parser, flag, **settings)
    add_device(parser)
    add_gaudi_flags(parser, default_mode="both, in turns")
    add_flag(parser, "--world_size", type=int, choices=WORLD_SIZES, help="ranks of the sharded case (default: 2)")
    add_flag(parser, "--case_timeout", type=at_least(1), metavar="SECONDS", help="how long a rank may stay silent")
    add_flag(parser, "--report_dir", metavar="DIR", help="write a report there, as pytest does")


def run(args: argparse.Namespace, words: Sequence[str]) -> int:
    if args.recorded is not None:
        return _check_recording(args)
    started, target = time.time(), read_target(args, read_engine(args))
    device = target.device
    require_devices(device, args.world_size or 1)
    subject = custom_subject(args.model)
    if args.report_dir:
        prepare_folder(Path(args.report_dir))

    from gaudi_models.suite.session import temporary_suite

    with temporary_suite(target, deadline=args.case_timeout, workloads=("mixed", "chat")) as suite:
        checkpoint = suite.checkpoint(subject)
        if (args.world_size or 1) > checkpoint.config.num_heads:
            raise OptionError(f"--world-size {args.world_size} is more than this model's attention heads")
        ranks = args.world_size or min(2, checkpoint.config.num_heads)
        cases = check_cases(subject, ranks, bool(load_tokenizer(checkpoint).chat_template), target)
        if all(reasons := [suite.declaration(suite.rig(case)).cannot for case in cases]):
            raise OptionError(f"{target.engine.name} can serve none of the cases: {reasons[0]}")
        where = f"of {target.engine.name} on {target.engine.server.base_url if target.engine.server else device}"
        print(f"{args.model} ({subject.family}): {len(cases)} cases {where}, against transformers in fp32")
        suite.references.outputs(subject, checkpoint)
        outcomes = _table(cases, suite.check_outputs)

    for case, outcome in outcomes.items():
        if outcome.status not in (Status.PASS, Status.NOT_RUN):
            print(f"\n{case.id}: {outcome.summary}\n{outcome.details}")
            print(f"Find the cause: {target.triage_command(case, case.id)}")
    if args.report_dir:
        print(f"\nReport: {_report(Path(args.report_dir), target, started, outcomes)}")
    counts = Counter(outcome.status for outcome in outcomes.values())
    totals = ", ".join(f"{count} {status.value}" for status, count in counts.items())
    print(f"\n{totals} in {time.time() - started:.0f} s")
    return exit_status(counts)


def _report(folder: Path, target: Target, started: float, outcomes: dict[Case, Outcome]) -> Path:
    results = [
        replace(Result.of(case.id, "outputs", outcome, case), triage=target.triage_command(case, case.id))
        for case, outcome in outcomes.items()
    ]
    return write_report(folder, finished_run(target, started, results, Path.cwd()))


def _check_recording(args: argparse.Namespace) -> int:
    flags = (
        *ENGINE_FLAGS,
        "--hpu_mode",
        "--emulated_card",
        "--emulated_release",
        "--world_size",
        "--case_timeout",
        "--report_dir",
    )
    if given := [flag for flag in flags if getattr(args, flag[2:])] + ["--device"] * (args.device != "auto"):
        raise OptionError(f"--recorded runs no engine, so {given[0].replace('_', '-')} has nothing to act on")
    vocab_size = Checkpoint.find(args.model, weights=False).config.vocab_size
    rows = read_recording(Path(args.recorded), vocab_size)

    from gaudi_models.suite.replay import judge_recording

    print(f"{args.recorded}: {len(rows)} rows of {args.model}, against transformers in fp32", flush=True)
    outcome = judge_recording(Checkpoint.find(args.model), rows)
    print(f"{outcome.status.value}: {outcome.summary}\n{outcome.details}".rstrip())
    return exit_status([outcome.status])


def _table(cases: Sequence[Case], check: Callable[[Case], Outcome]) -> dict[Case, Outcome]:
    """Each row is printed as it runs, so the table is the progress too."""
    names = [case.id.removeprefix(f"{case.subject.name}-") for case in cases]
    width, outcomes = max(map(len, names)), {}
    print(f"\n{'':5}  {'case':<{width}}  {'verdict':<13}  figure")
    for number, (name, case) in enumerate(zip(names, cases, strict=True), 1):
        print(f"{f'{number}/{len(cases)}':>5}  {name:<{width}}  ", end="", flush=True)
        outcomes[case] = outcome = check(case)
        print(f"{outcome.status.value:<13}  {outcome.summary}", flush=True)
    return outcomes
