"""Judge an engine on a cover of the matrix, or a recording, against a reference computed on the spot."""

import argparse
import contextlib
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from gaudi_models.base.files import printable
from gaudi_models.cli.parsing import add_device, add_flag, add_gaudi_flags, at_least, read_platform
from gaudi_models.devices.choosing import require_devices
from gaudi_models.engines.flags import ENGINE_FLAGS, read_engine
from gaudi_models.engines.recording import read_recording
from gaudi_models.errors import OptionError, first_line
from gaudi_models.inputs.text import load_tokenizer
from gaudi_models.report.folder import PAGE
from gaudi_models.report.judged import closing_lines
from gaudi_models.report.results import Declarations, case_result
from gaudi_models.report.writing import finish_report, new_run, opened_report, save_progress
from gaudi_models.runtime.models.checkpoint import DecoderCheckpoint
from gaudi_models.suite.cases.case import WORLD_SIZES
from gaudi_models.suite.cases.platform import Platform, refuse_quant_config
from gaudi_models.suite.cases.selection import check_cases
from gaudi_models.suite.results import Result, Run
from gaudi_models.suite.samples.specs import ModelSpec, custom_spec


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flag(parser, "--model", "--model_name_or_path", required=True, metavar="M", help="a hub name or a folder")
    add_flag(parser, "--recorded", metavar="FILE", help="judge this recording of the model, and run no engine")
    for flag, settings in ENGINE_FLAGS.items():
        add_flag(parser, flag, **settings)
    add_device(parser)
    add_gaudi_flags(parser, default_mode="both, in turns")
    add_flag(parser, "--world_size", type=int, choices=WORLD_SIZES, help="ranks of the sharded case (default: 2)")
    add_flag(parser, "--case_timeout", type=at_least(1), metavar="SECONDS", help="how long a rank may stay silent")
    add_flag(parser, "--baselines", metavar="DIR", help="the folder that declares known failures (default: baselines)")
    add_flag(parser, "--report_dir", metavar="DIR", help="write a report there, as pytest does")


def run(args: argparse.Namespace, words: Sequence[str]) -> int:
    if args.recorded is not None:
        return _check_recording(args)
    with opened_report(Path(args.report_dir)) if args.report_dir else contextlib.nullcontext() as folder:
        started, platform = time.time(), read_platform(args, read_engine(args))
        refuse_quant_config("check")
        reports = Path(args.report_dir) if args.report_dir else None
        known = Declarations.read(Path(args.baselines or "baselines"), bool(args.baselines), reports)
        require_devices(platform.device, args.world_size or 1)
        spec, so_far = custom_spec(args.model), new_run(platform, Path.cwd())
        try:
            for so_far in _judge(args, spec, platform, known, so_far):  # noqa: B020
                if folder:
                    save_progress(folder, so_far)
        except (Exception, KeyboardInterrupt) as error:
            so_far = replace(so_far, troubles=[first_line(error)])
            if _conclude(so_far, started, folder) == 1:  # a regression outranks what came after it
                return 1
            raise
        return _conclude(replace(so_far, interrupted=False), started, folder)


def _judge(
    args: argparse.Namespace, spec: ModelSpec, platform: Platform, known: Declarations, run: Run
) -> Iterator[Run]:
    """Yields the run as it grows. Each row is printed as it runs, so the table is the progress too."""
    from gaudi_models.suite.session import temporary_suite

    with temporary_suite(platform, deadline=args.case_timeout, workloads=("mixed", "chat")) as suite:
        checkpoint = suite.references.checkpoint(spec)
        if (args.world_size or 1) > checkpoint.num_heads:
            raise OptionError(f"--world-size {args.world_size} is more than this model's attention heads")
        ranks = args.world_size or min(2, checkpoint.num_heads)
        cases = check_cases(spec, ranks, bool(load_tokenizer(checkpoint).chat_template), platform)
        yield replace(run, unreached=len(cases))
        if all(reasons := [suite.capabilities(suite.scenario(case)).cannot for case in cases]):
            raise OptionError(f"{platform.engine.name} can serve none of the cases: {reasons[0]}")
        engine = platform.engine
        where = f"of {engine.name} on {engine.server.base_url if engine.server else platform.device}"
        print(f"{args.model} ({spec.family}): {len(cases)} cases {where}, against transformers in fp32")
        suite.references.stored.outputs(spec, checkpoint)
        names = [case.id.removeprefix(f"{case.spec.name}-") for case in cases]
        width, words = max(map(len, names)), ["--baselines", args.baselines] if args.baselines else []
        print(f"\n{'':5}  {'case':<{width}}  {'verdict':<13}  figure")
        for number, (name, case) in enumerate(zip(names, cases, strict=True), 1):
            print(f"{f'{number}/{len(cases)}':>5}  {name:<{width}}  ", end="", flush=True)
            result = case_result(case, "outputs", suite.check_outputs(case), platform, known, words)
            yield (run := replace(run, results=[*run.results, result], unreached=len(cases) - number))
            print(f"{result.status.value:<13}  {result.summary}", flush=True)


def _conclude(run: Run, started: float, folder: Path | None) -> int:
    run = replace(run, seconds=round(time.time() - started, 1))
    run = finish_report(folder, run) if folder else run
    for result in run.results:
        if result.triage:
            print(f"\n{result.id}: {result.summary}\n{result.details}\nFind the cause: {result.triage}")
    if folder and not run.troubles:
        print(f"\nReport: {folder / PAGE}")
    if counts := Counter(result.status.value for result in run.results):
        print(f"\n{', '.join(f'{count} {status}' for status, count in counts.items())} in {run.seconds:.0f} s")
    if run.results or run.unreached:
        print(printable("\n".join(closing_lines(run))))
    return run.exit_status


def _check_recording(args: argparse.Namespace) -> int:
    flags = (
        *ENGINE_FLAGS,
        "--hpu_mode",
        "--emulated_card",
        "--emulated_release",
        "--world_size",
        "--case_timeout",
        "--baselines",
        "--report_dir",
    )
    if given := [flag for flag in flags if getattr(args, flag[2:])] + ["--device"] * (args.device != "auto"):
        raise OptionError(f"--recorded runs no engine, so {given[0].replace('_', '-')} has nothing to act on")
    refuse_quant_config("check")
    vocab_size = DecoderCheckpoint.find(args.model, weights=False).vocab_size
    rows = read_recording(Path(args.recorded), vocab_size)

    from gaudi_models.suite.gates.outputs.replay import judge_recording

    print(f"{args.recorded}: {len(rows)} rows of {args.model}, against transformers in fp32", flush=True)
    outcome = judge_recording(DecoderCheckpoint.find(args.model), rows)
    print(f"{outcome.status.value}: {outcome.summary}\n{outcome.details}".rstrip())
    result = Result.of(args.recorded, "outputs", outcome)
    judged = replace(new_run(Platform(), Path.cwd()), results=[result], interrupted=False)
    print(printable("\n".join(closing_lines(judged))))
    return judged.exit_status
