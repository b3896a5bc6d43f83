"""Generate text and time it, with the flags of optimum-habana's run_generation.py."""

import argparse
import json
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gaudi_models.base.files import prepare_file, prepare_folder, write_atomically
from gaudi_models.base.options import EMULATED_TIMINGS
from gaudi_models.base.request import Request
from gaudi_models.cli import trace
from gaudi_models.cli.model_flags import add_model_flags, run_options
from gaudi_models.cli.parsing import add_flag, add_switch, at_least
from gaudi_models.cli.prompts import Prompts, add_prompt_flags
from gaudi_models.cli.ranks import Load, run_on_ranks, trusts_remote_code
from gaudi_models.engines.recording import recorded_rows, write_recording
from gaudi_models.errors import OptionError
from gaudi_models.inputs.text import load_tokenizer
from gaudi_models.runtime.models.checkpoint import DecoderCheckpoint

if TYPE_CHECKING:
    from gaudi_models.engines.native.engine import NativeEngine
    from gaudi_models.runtime.generation.measure import Measurement, TextJob

_PROFILES = "hpu_profile"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser)
    add_prompt_flags(parser, max_new_tokens=100)

    group = parser.add_argument_group("measuring")
    add_flag(group, "--warmup", type=at_least(0), default=3, help="untimed runs")
    add_flag(group, "--n_iterations", type=at_least(1), default=5, help="timed runs")
    add_switch(group, "--clear_hpu_graphs_cache", "drop recorded graphs after each run")
    add_switch(group, "--show_graphs_count", "print the number of graphs, as is always done")
    add_flag(group, "--output_dir", metavar="DIR", help="where results.json goes")
    add_flag(group, "--record", metavar="FILE", help="one more, untimed run, recorded for `check --recorded`")
    add_switch(group, "--debug", "first trace the loading, the prefill and one decode step, as `trace` does")
    group = parser.add_argument_group("profiling, in one more run, into --output_dir or hpu_profile/")
    add_flag(group, "--profiling_steps", type=at_least(0), default=0, metavar="N", help="steps to record")
    add_flag(group, "--profiling_warmup_steps", type=at_least(0), default=0, metavar="N", help="steps to skip first")
    add_switch(group, "--profiling_record_shapes", "record each op's shapes")
    add_switch(group, "--profile_whole_sequences", "a step is a whole generation, and not one token")


def run(args: argparse.Namespace, words: Sequence[str]) -> int:
    options, prompts = run_options(args), Prompts(args)
    if args.clear_hpu_graphs_cache and not options.graphs:
        raise OptionError("--clear_hpu_graphs_cache needs --use_hpu_graphs")
    for name in ("profiling_warmup_steps", "profiling_record_shapes", "profile_whole_sequences"):
        if getattr(args, name) and not args.profiling_steps:
            raise OptionError(f"--{name} needs --profiling_steps")
    if args.output_dir or args.profiling_steps:
        prepare_folder(Path(args.output_dir or _PROFILES))
    if args.record is not None:
        if options.quantizes:
            raise OptionError(
                "--record: a recording holds no FP8 scales; judge this run with `triage --replay -- FLAGS`"
            )
        if options.adapter:
            raise OptionError("--record: a recording names no adapter; judge this run with `triage --replay -- FLAGS`")
        prepare_file(Path(args.record), "--record")

    def work(checkpoint: DecoderCheckpoint, load: Load) -> int:
        from gaudi_models.runtime.generation.measure import batch_requests, measure

        tokenizer = load_tokenizer(checkpoint, trusts_remote_code(args), options.adapter)
        job = prompts.job(tokenizer, checkpoint, args.clear_hpu_graphs_cache)
        engine = _load_traced(args, load, next(batch_requests(tokenizer, job))[0]) if args.debug else load(None)
        result = measure(engine.generator, tokenizer, job, args.warmup, args.n_iterations)
        if engine.group.rank == 0 or args.verbose_workers:
            outputs = _outputs_block(job.prompts, result, job.strategy.answers_per_prompt)
            print(outputs + _stats_block(result, engine), flush=True)
        if engine.group.rank == 0 and args.output_dir:
            _write_results(Path(args.output_dir), job.prompts, result, engine)
        if args.record:
            _record(Path(args.record), engine, batch_requests(tokenizer, job))
        if args.profiling_steps:
            _profile(args, engine, tokenizer, job)
        return 0

    return run_on_ranks(args, words, options, work)


def _load_traced(args: argparse.Namespace, load: Load, request: Request) -> "NativeEngine":
    from gaudi_models.triage.trace.tracer import Tracer

    path = prepare_file(Path(args.output_dir) / "trace.json" if args.output_dir else trace.usual_path(), "--debug")
    tracer = Tracer(args.verbose_workers)
    engine = load(tracer.begin)
    first_steps = replace(request, max_new_tokens=min(request.max_new_tokens, trace.PASSES))
    tracer.run(engine, first_steps, args.model_name_or_path, path)
    return engine


def _profile(args: argparse.Namespace, engine: "NativeEngine", tokenizer: Any, job: "TextJob") -> None:
    from gaudi_models.runtime.generation.profiling import ProfilePlan, profile

    path = Path(args.output_dir or _PROFILES) / f"rank{engine.group.rank}.pt.trace.json"
    plan = ProfilePlan(
        args.profiling_warmup_steps, args.profiling_steps, args.profile_whole_sequences, args.profiling_record_shapes
    )
    profile(engine.generator, tokenizer, job, plan, path)
    print(f"Profile: {path}", flush=True)


def _outputs_block(prompts: list[str], result: "Measurement", copies: int) -> str:
    lines = ["", "Input/outputs:"]
    for index, prompt in enumerate(prompts):
        texts = result.texts[index * copies : (index + 1) * copies]
        lines += [f"input {index + 1}: {(prompt,)}", *(f"output {n}: {(text,)}" for n, text in enumerate(texts, 1)), ""]
    return "\n".join(lines)


def _stats_block(result: "Measurement", engine: "NativeEngine") -> str:
    backend, memory = engine.backend, engine.backend.memory()
    next_token = "none made" if result.next_token_seconds is None else f"{1000 * result.next_token_seconds:.2f} ms"
    dtype = backend.options.dtype + (" with FP8" if backend.options.quantizes else "")
    figures = {
        "Throughput (including tokenization)": f"{result.throughput:.2f} tokens/second",
        "Number of HPU graphs": backend.graph_count,
        "Memory allocated": f"{memory.allocated / 2**30:.2f} GB",
        "Max memory allocated": f"{memory.peak / 2**30:.2f} GB",
        "Total memory available": f"{memory.total / 2**30:.2f} GB",
        "Graph compilation duration": f"{result.warmup_seconds:.2f} seconds",
        "Device": f"{backend.describe()}, {dtype}, world size {engine.group.size}",
        "First token latency": f"{1000 * result.first_token_seconds:.2f} ms",
        "Next token latency": next_token,
    }
    lines = [f"{label:<35} = {figure}" for label, figure in figures.items()]
    if backend.emulated:
        lines.append(EMULATED_TIMINGS)
    rule = "-" * max(map(len, lines))
    return "\n".join(["", "Stats:", rule, *lines, rule])


def _record(path: Path, engine: "NativeEngine", batches: Iterable[tuple[Request, int]]) -> None:
    options, device = engine.backend.options, engine.describe()
    rows = [
        row
        for request, wanted in batches
        for row in recorded_rows(request, engine.generate(request), options, device)[:wanted]
    ]
    if engine.group.rank == 0:
        write_recording(path, rows)


def _write_results(folder: Path, prompts: list[str], result: "Measurement", engine: "NativeEngine") -> None:
    results = {
        "format": "gaudi-models/results",
        "version": 1,
        "throughput": result.throughput,
        # Each text in a list of its own, as optimum-habana writes them.
        "input": [[prompt] for prompt in prompts],
        "output": [[text] for text in result.texts],
        "token_ids": result.token_ids,
        "device": engine.backend.describe(),
        "dtype": engine.backend.options.dtype,
        "world_size": engine.group.size,
        "first_token_seconds": result.first_token_seconds,
        "next_token_seconds": result.next_token_seconds,
    }
    write_atomically(folder / "results.json", json.dumps(results, ensure_ascii=False, indent=2) + "\n")
