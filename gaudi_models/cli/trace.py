"""Print every weight as it loads and every layer as it runs, flag what looks wrong, and save that as a file."""

import argparse
import time
import uuid
from collections.abc import Sequence
from pathlib import Path

from gaudi_models.base.files import prepare_file, printable
from gaudi_models.cli.model_flags import add_model_flags, run_options
from gaudi_models.cli.parsing import add_flag, positive
from gaudi_models.cli.prompts import Prompts, add_prompt_flags
from gaudi_models.cli.ranks import Load, run_on_ranks, trusts_remote_code
from gaudi_models.errors import OptionError
from gaudi_models.inputs.text import load_tokenizer
from gaudi_models.runtime.models.checkpoint import DecoderCheckpoint
from gaudi_models.triage.trace.diff import TOLERANCES, TraceDiff
from gaudi_models.triage.trace.record import read_trace

PASSES = 2  # the prefill and one decode step


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flag(parser, "--output", "-o", metavar="FILE", help="default: reports/trace-TIME-ID.json")
    add_flag(parser, "--diff", nargs=2, metavar=("A", "B"), help="compare two saved traces, and run nothing")
    usual = ", ".join(f"{limit:g} in {dtype}" for dtype, limit in TOLERANCES.items())
    add_flag(parser, "--tolerance", type=positive, help=f"for --diff, the relative difference to allow ({usual})")
    add_model_flags(parser, required=False)
    add_prompt_flags(parser, max_new_tokens=PASSES)
    parser.set_defaults(use_kv_cache=True)
    add_flag(
        parser, "--no_kv_cache", dest="use_kv_cache", action="store_false", help="here the cache is on unless this"
    )


def usual_path() -> Path:
    return Path("reports") / f"trace-{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}.json"


def run(args: argparse.Namespace, words: Sequence[str]) -> int:
    if bool(args.diff) == bool(args.model_name_or_path):
        raise OptionError("trace needs either --model M or --diff A B")
    if args.diff:
        return _diff(Path(args.diff[0]), Path(args.diff[1]), args.tolerance)
    if args.tolerance:
        raise OptionError("--tolerance needs --diff")
    options, prompts = run_options(args), Prompts(args)
    path = prepare_file(usual_path() if args.output is None else Path(args.output), "--output")

    def work(checkpoint: DecoderCheckpoint, load: Load) -> int:
        from gaudi_models.runtime.generation.measure import batch_requests
        from gaudi_models.triage.trace.tracer import Tracer

        tokenizer, tracer = (
            load_tokenizer(checkpoint, trusts_remote_code(args), options.adapter),
            Tracer(args.verbose_workers),
        )
        request, _ = next(batch_requests(tokenizer, prompts.job(tokenizer, checkpoint)))
        engine = load(tracer.begin)
        finite = tracer.run(engine, request, args.model_name_or_path, path)
        return int(not finite and engine.group.rank == 0)

    return run_on_ranks(args, words, options, work)


def _diff(a: Path, b: Path, tolerance: float | None) -> int:
    diff = TraceDiff(read_trace(a), read_trace(b), tolerance)
    if first := diff.first:
        status, verdict = (
            1,
            f"They first differ at {first.name}: by {first.size:.2g}, where {first.limit:g} is allowed.",
        )
    elif diff.left_out:
        status, verdict = 2, f"Could not tell: {diff.left_out[0]}."
    else:
        status, verdict = 0, f"They agree: the largest difference is {max(each.size for each in diff.differences):.2g}."
    lines = [f"A: {a}", f"B: {b}", *diff.context, "", *map(str, diff.differences), "", verdict]
    lines.append(f"Compared: {', '.join(f'{what} {count}' for what, count in diff.compared.items())}.")
    lines.append(f"Not compared: {'; '.join(diff.left_out) or 'nothing'}.")
    print(printable("\n".join(lines)))
    return status
