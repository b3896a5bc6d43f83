"""Generate text and time it, with the flags of optimum-habana's run_generation.py."""

import argparse
import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gaudi_models.checkpoint import Checkpoint
from gaudi_models.cli.model_flags import add_model_flags, run_options
from gaudi_models.cli.parsing import add_flag, add_switch, at_least
from gaudi_models.cli.ranks import run_on_ranks, trusts_remote_code
from gaudi_models.engines.recording import recorded_rows, write_recording
from gaudi_models.errors import OptionError
from gaudi_models.files import prepare_folder, write_atomically
from gaudi_models.generation.text import load_tokenizer, pad_token_id, read_conversation, render_chat, stop_token_ids
from gaudi_models.options import Request, Sampling

if TYPE_CHECKING:
    from gaudi_models.engines.native import NativeEngine
    from gaudi_models.generation.measure import Measurement

DEFAULT_PROMPTS = (
    "DeepSpeed is a machine learning framework",
    "The quickest way to learn a language is",
    "Once the rain had stopped, the village",
    "A good test fails when",
    "Three things to see in Lisbon are",
    "Photosynthesis is the process by which",
    "The old map showed",
    "To bake bread at home, you need",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser)
    group = parser.add_argument_group("prompts")
    add_flag(group, "--prompt", nargs="+", help="repeated to fill a batch; more than a batch run in turn")
    add_switch(group, "--use_chat_template", "wrap each prompt as a user's turn")
    add_flag(group, "--chat_template", metavar="FILE", help='a JSON list of {"role", "content"} messages')
    add_flag(group, "--max_input_tokens", type=int, default=0, help="if positive, pad or cut prompts to this")

    group = parser.add_argument_group("decoding")
    add_flag(group, "--max_new_tokens", type=at_least(1), default=100)
    add_flag(group, "--ignore_eos", action=argparse.BooleanOptionalAction, default=True, help="run past EOS")
    add_switch(group, "--do_sample", "sample, in place of greedy decoding")
    add_flag(group, "--temperature", type=float, default=1.0)
    add_flag(group, "--top_k", type=int)
    add_flag(group, "--top_p", type=float, default=1.0)
    add_flag(group, "--num_return_sequences", type=at_least(1), default=1, help="samples for each prompt")

    group = parser.add_argument_group("measuring")
    add_flag(group, "--warmup", type=at_least(0), default=3, help="untimed runs")
    add_flag(group, "--n_iterations", type=at_least(1), default=5, help="timed runs")
    add_switch(group, "--clear_hpu_graphs_cache", "drop recorded graphs after each run")
    add_switch(group, "--show_graphs_count", "print the number of graphs, as is always done")
    add_flag(group, "--output_dir", metavar="DIR", help="where results.json goes")
    add_flag(group, "--record", metavar="FILE", help="one more, untimed run, recorded for `check --recorded`")


def run(args: argparse.Namespace, words: Sequence[str]) -> int:
    options, sampling = run_options(args), _sampling(args)
    if args.chat_template and (args.prompt or args.use_chat_template):
        raise OptionError("--chat_template holds the whole prompt; leave out --prompt and --use_chat_template")
    if args.prompt and not all(args.prompt):
        raise OptionError("--prompt is empty: there is nothing to continue")
    if args.clear_hpu_graphs_cache and not options.graphs:
        raise OptionError("--clear_hpu_graphs_cache needs --use_hpu_graphs")
    conversation = read_conversation(Path(args.chat_template)) if args.chat_template else None
    if args.output_dir:
        prepare_folder(Path(args.output_dir))
    if args.record is not None:
        if Path(args.record).is_dir():
            raise OptionError(f"--record needs a file's name, and {args.record!r} is a folder")
        prepare_folder(Path(args.record).parent)

    def work(checkpoint: Checkpoint, load: Callable[[], "NativeEngine"]) -> int:
        from gaudi_models.generation.measure import TextJob, batch_requests, measure

        tokenizer = load_tokenizer(checkpoint, trusts_remote_code(args))
        job = TextJob(
            prompts=_prompts(args, tokenizer, conversation),
            templated=bool(conversation or args.use_chat_template),
            batch_size=args.batch_size,
            copies=args.num_return_sequences,
            max_input_tokens=max(args.max_input_tokens, 0),
            max_new_tokens=args.max_new_tokens,
            pad_token_id=pad_token_id(tokenizer, checkpoint),
            stop_token_ids=() if args.ignore_eos else stop_token_ids(tokenizer, checkpoint),
            sampling=sampling,
            drop_graphs=args.clear_hpu_graphs_cache,
        )
        engine = load()
        result = measure(engine.generator, tokenizer, job, args.warmup, args.n_iterations)
        if engine.group.rank == 0 or args.verbose_workers:
            print(_outputs_block(job.prompts, result, job.copies) + _stats_block(result, engine), flush=True)
        if engine.group.rank == 0 and args.output_dir:
            _write_results(Path(args.output_dir), job.prompts, result, engine)
        if args.record:
            _record(Path(args.record), engine, batch_requests(tokenizer, job))
        return 0

    return run_on_ranks(args, words, options, work)


def _sampling(args: argparse.Namespace) -> Sampling | None:
    if args.do_sample:
        return Sampling(args.temperature, args.top_k, args.top_p, args.seed)
    for name, default in (("temperature", 1.0), ("top_k", None), ("top_p", 1.0), ("num_return_sequences", 1)):
        if getattr(args, name) != default:
            raise OptionError(f"--{name} needs --do_sample")
    return None


def _prompts(args: argparse.Namespace, tokenizer: Any, conversation: Any) -> list[str]:
    texts = args.prompt or list(DEFAULT_PROMPTS[: args.batch_size])
    if conversation:
        texts = [render_chat(tokenizer, conversation)]
    elif args.use_chat_template:
        texts = [render_chat(tokenizer, [{"role": "user", "content": text}]) for text in texts]
    return [texts[index % len(texts)] for index in range(max(args.batch_size, len(texts)))]


def _outputs_block(prompts: list[str], result: "Measurement", copies: int) -> str:
    lines = ["", "Input/outputs:"]
    for index, prompt in enumerate(prompts):
        texts = result.texts[index * copies : (index + 1) * copies]
        lines += [f"input {index + 1}: {(prompt,)}", *(f"output {n}: {(text,)}" for n, text in enumerate(texts, 1)), ""]
    return "\n".join(lines)


def _stats_block(result: "Measurement", engine: "NativeEngine") -> str:
    backend, memory = engine.backend, engine.backend.memory()
    next_token = "none made" if result.next_token_seconds is None else f"{1000 * result.next_token_seconds:.2f} ms"
    figures = {
        "Throughput (including tokenization)": f"{result.throughput:.2f} tokens/second",
        "Number of HPU graphs": backend.graph_count,
        "Memory allocated": f"{memory.allocated / 2**30:.2f} GB",
        "Max memory allocated": f"{memory.peak / 2**30:.2f} GB",
        "Total memory available": f"{memory.total / 2**30:.2f} GB",
        "Graph compilation duration": f"{result.warmup_seconds:.2f} seconds",
        "Device": f"{backend.describe()}, {backend.options.dtype}, world size {engine.group.size}",
        "First token latency": f"{1000 * result.first_token_seconds:.2f} ms",
        "Next token latency": next_token,
    }
    lines = [f"{label:<35} = {figure}" for label, figure in figures.items()]
    if backend.emulated:
        lines.append("These are the emulator's timings on a CPU. They say nothing of a Gaudi's speed.")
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
