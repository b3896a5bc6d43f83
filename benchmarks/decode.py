"""Greedy decoding speed: this package's fast path beside transformers, in one run.

The contenders take turns, round by round, so that a busy spell on the machine hits them all alike.
"""

import argparse
import time
from collections.abc import Callable
from statistics import median

import torch
import transformers
from tqdm import tqdm

from gaudi_models.checkpoint import Checkpoint
from gaudi_models.engines.native import NativeEngine
from gaudi_models.generation.text import load_tokenizer
from gaudi_models.options import RunOptions
from gaudi_models.request import Request
from gaudi_models.suite.reference.model import load_reference
from gaudi_models.suite.workloads import prompt_text

Contender = Callable[[], list[list[int]]]


def ours(engine: NativeEngine, request: Request) -> Contender:
    return lambda: engine.generator.generate(request).token_ids


def theirs(checkpoint: Checkpoint, options: RunOptions, request: Request, compiled: bool) -> Contender:
    model = load_reference(checkpoint, getattr(torch, options.dtype)).to(options.device)
    tokens = torch.tensor(request.prompts, device=options.device)
    settings = {"max_new_tokens": request.max_new_tokens, "do_sample": False, "pad_token_id": 0}
    if compiled:
        settings["cache_implementation"] = "static"
        if options.device == "cpu":  # on a GPU, a static cache makes transformers compile by itself
            model.forward = torch.compile(model.forward, dynamic=False)

    def generate() -> list[list[int]]:
        output = model.generate(tokens, attention_mask=torch.ones_like(tokens), **settings)
        return output[:, tokens.shape[1] :].tolist()

    return generate


def timed(contender: Contender) -> tuple[float, list[list[int]]]:
    started = time.perf_counter()
    rows = contender()  # reading the tokens waits for the device
    return time.perf_counter() - started, rows


def compare(contenders: dict[str, Contender], rounds: int) -> None:
    first = {name: timed(each) for name, each in tqdm(contenders.items(), "Warming up", leave=False, disable=None)}
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in tqdm(range(rounds), "Timing", leave=False, disable=None):
        for name, contender in contenders.items():
            seconds[name].append(timed(contender)[0])
    print("| Contender | Tokens/s (median) | Slowest to fastest | First run, s | Same tokens as transformers |")
    print("|---|---|---|---|---|")
    for name, (warm_up, rows) in first.items():
        rates = [sum(map(len, rows)) / each for each in seconds[name]]
        same = "yes" if rows == first["transformers"][1] else "no"
        print(f"| {name} | {median(rates):.1f} | {min(rates):.1f} to {max(rates):.1f} | {warm_up:.0f} | {same} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True, help="a hub name or a folder")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), nargs="+", default=("float32", "bfloat16"))
    parser.add_argument("--batch-size", type=int, default=1)
    parser.add_argument("--prompt-tokens", type=int, default=16)
    parser.add_argument("--new-tokens", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()

    checkpoint = Checkpoint.find(args.model)
    tokenizer = load_tokenizer(checkpoint)
    prompts = [tokenizer.encode(prompt_text(row))[: args.prompt_tokens] for row in range(args.batch_size)]
    request = Request(prompts, args.new_tokens)
    for dtype in args.dtype:
        shared = {"device": args.device, "dtype": dtype, "attention": "flash", "reuse_cache": True}
        plain = NativeEngine(checkpoint, RunOptions(**shared))
        fast = NativeEngine(checkpoint, RunOptions(**shared, graphs=True), plain.model)
        print(
            f"\n{args.model} in {dtype} on {plain.backend.describe()}; batch {args.batch_size}, "
            f"{request.prompt_width} tokens in, {args.new_tokens} out, prefill included; "
            f"torch {torch.__version__}, transformers {transformers.__version__}\n"
        )
        contenders = {
            "transformers": theirs(checkpoint, plain.backend.options, request, compiled=False),
            "transformers, static cache and compile": theirs(checkpoint, plain.backend.options, request, compiled=True),
            "gaudi-models": ours(plain, request),
            "gaudi-models --use_graphs": ours(fast, request),
        }
        compare(contenders, args.rounds)


if __name__ == "__main__":
    main()
