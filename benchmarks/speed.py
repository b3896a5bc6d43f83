"""This package beside transformers, llama.cpp, vLLM and the memory's bandwidth, in one run.

The contenders take turns, round by round, so that a busy spell on the machine hits them all alike.
"""

import argparse
import contextlib
import gc
import os
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from statistics import median

import torch
import transformers
from tqdm import tqdm

from benchmarks import llama_cpp
from benchmarks.contenders import Ours, load_transformers, theirs
from benchmarks.gguf_file import write_gguf
from benchmarks.random_weights import RandomCheckpoint
from benchmarks.vllm_server import vllm_completing
from benchmarks.works import SHAPES, WORKS
from gaudi_models.base.fp8_config import Fp8Config
from gaudi_models.base.options import RunOptions
from gaudi_models.base.request import Request
from gaudi_models.engines.native.engine import NativeEngine
from gaudi_models.inputs import DATA_VARIABLE
from gaudi_models.inputs.text import load_tokenizer
from gaudi_models.runtime.models.checkpoint import DecoderCheckpoint
from gaudi_models.suite.cases.workloads import prompt_text
from gaudi_models.suite.samples.gptq import Packing, build_gptq
from gaudi_models.suite.samples.specs import SMALL_MODEL

_PIQA, _PIQA_ROWS, _PIQA_BATCH_SIZE = "piqa", 48, 8
_PACKING = Packing(group_size=64, symmetric=True)  # 4.5 bits a weight in memory, as Q4_0 has
_GGUF_TYPES = {"float32": ["F32"], "bfloat16": ["BF16", "F16"]}  # F16 is its usual type of that size.
_OVERRIDES = ("batch_size", "prompt_tokens", "new_tokens")


def main():
    works = {work.name: work for each in WORKS.values() for work in each}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL_MODEL, help="for the CPU's works; default: %(default)s")
    parser.add_argument("--device", choices=WORKS, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--only", nargs="+", choices=[*works, _PIQA], help="default: the device's works")
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), nargs="+", default=("float32", "bfloat16"))
    parser.add_argument("--layers", type=int, help="cut the random models down to this many, for a trial")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cold", action="store_true", help="start with an empty compile cache")
    parser.add_argument("--no-compiled-peer", action="store_true", help="leave out transformers' compiled path")
    parser.add_argument("--vllm-python", metavar="PYTHON", help="add vLLM, from this environment, to the CPU's works")
    for name in _OVERRIDES:
        parser.add_argument(f"--{name.replace('_', '-')}", type=int, help="default: the work's")
    args = parser.parse_args()

    transformers.utils.logging.disable_progress_bar()
    names = args.only or [work.name for work in WORKS[args.device]] + [_PIQA] * (args.device == "cpu")
    changes = {name: value for name in _OVERRIDES if (value := getattr(args, name))}
    with tempfile.TemporaryDirectory(prefix="gaudi-models-bench-") as scratch:
        if args.cold:
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{scratch}/compiled"
        peer = llama_cpp.describe() if llama_cpp.PROGRAM else llama_cpp.MISSING
        print(f"torch {torch.__version__} with {torch.backends.cpu.get_cpu_capability()}", end=", ")
        print(f"transformers {transformers.__version__}; {peer}")
        for name in names:
            if name == _PIQA:
                for dtype in args.dtype:
                    run_piqa(args, dtype)
            elif works[name].dtype in args.dtype:
                with contextlib.ExitStack() as servers:
                    run_work(replace(works[name], **changes), args, Path(scratch), servers)
            gc.collect()


def bandwidth_meter(device):
    """Returns a function that gives bytes a second: the best of some sums and products over more than a cache holds."""
    matrix = torch.ones(2**16 if device == "cpu" else 2**18, 4096, device=device)
    reads = (lambda: matrix.sum().item(), lambda: (matrix @ matrix[0]).sum().item())
    return lambda: matrix.nbytes / min(_timed(read)[0] for read in reads for _ in range(3))


def run_work(work, args, scratch, servers):
    def checkpoint_for(label):
        if not work.shape and label == "gptq":
            (folder := scratch / work.name).mkdir()
            build_gptq(checkpoint_for("plain"), folder, _PACKING)
            return DecoderCheckpoint(folder)
        if not work.shape:
            return DecoderCheckpoint.find(args.model)
        settings = SHAPES[work.shape] | ({"num_hidden_layers": args.layers} if args.layers else {})
        settings["fused_qkv"] = args.device == "cuda"
        return RandomCheckpoint(scratch / f"{work.name}-{label}", settings, gptq=label == "gptq")

    checkpoint, rows = checkpoint_for("plain"), range(work.batch_size)
    if work.shape:
        prompts = torch.randint(checkpoint.config.vocab_size, (work.batch_size, work.prompt_tokens)).tolist()
    else:
        texts = [prompt_text(row, work.prompt_tokens) for row in rows]
        prompts = [load_tokenizer(checkpoint).encode(text)[: work.prompt_tokens] for text in texts]
    request, contenders = Request(prompts, work.new_tokens), {}
    plain = RunOptions(args.device, work.dtype, "flash_causal", reuse_cache=True)
    fast = replace(plain, graphs=True, compile=args.device == "cuda")
    if not work.alone:
        contenders["transformers"] = theirs(checkpoint, args.device, work.dtype, request, compiled=False)
        if not args.no_compiled_peer:
            contenders["transformers, compiled"] = theirs(checkpoint, args.device, work.dtype, request, compiled=True)
        if llama_cpp.PROGRAM and (args.model, work.shape, work.batch_size) == (SMALL_MODEL, "", 1):
            for kind in _GGUF_TYPES[work.dtype] + ["Q4_0"] * ("gptq" in work.quantized):
                write_gguf(checkpoint, path := scratch / f"{kind}.gguf", kind, "F16" if kind == "Q4_0" else kind)
                url = servers.enter_context(llama_cpp.llama_server(path, "-t", str(torch.get_num_threads())))
                contenders[f"llama.cpp, {kind}"] = llama_cpp.completing(url, request)
        if args.vllm_python and not work.shape:
            server = vllm_completing(os.path.abspath(args.vllm_python), checkpoint, work.dtype, request, scratch)
            contenders["vLLM"] = servers.enter_context(server)
        contenders["gaudi-models"] = Ours(engine := NativeEngine(checkpoint, plain), request)
        contenders["gaudi-models, graphs"] = Ours(NativeEngine(checkpoint, fast, engine.model), request)
    for kind in work.quantized:
        options = replace(fast, fp8=Fp8Config("unit_scale") if kind == "fp8" else None)
        contenders[f"gaudi-models, graphs, {kind}"] = Ours(NativeEngine(checkpoint_for(kind), options), request)

    last = list(contenders.values())[-1]
    model = f"{work.shape}'s shape with random weights" if work.shape else args.model
    print(
        f"\n{work.name}: {model}, {checkpoint.config.num_layers} layers, in {work.dtype} on {last.engine.describe()}; "
        f"batch {work.batch_size}, {request.prompt_width} tokens in, {work.new_tokens} out, prefill included"
    )
    if args.device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    decodes = work.new_tokens > 1
    read = {name: each.bytes_a_step / work.batch_size for name, each in contenders.items() if isinstance(each, Ours)}
    tokens = work.batch_size * (work.new_tokens if decodes else request.prompt_width)
    compare(contenders, args.rounds, tokens, "Tokens/s", read if decodes else {}, args.device)
    peak = last.engine.backend.memory().peak / 1e9
    print(f"Our last contender's first token: {last.last.first_token_seconds:.3f} s. Peak memory of all: {peak:.1f} GB")


def run_piqa(args, dtype):
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM

    from gaudi_models.engines.evaluation import GaudiModelsLM
    from gaudi_models.inputs.tasks import load_tasks

    checkpoint = DecoderCheckpoint.find(args.model)
    (tasks, manager), tokenizer = load_tasks([_PIQA], os.environ.get(DATA_VARIABLE)), load_tokenizer(checkpoint)
    engine, size = (
        NativeEngine(checkpoint, RunOptions(args.device, dtype, "flash")),
        args.batch_size or _PIQA_BATCH_SIZE,
    )
    models = {
        "lm-eval's hf": HFLM(load_transformers(checkpoint, args.device, dtype), tokenizer=tokenizer, batch_size=size),
        "gaudi-models": GaudiModelsLM(engine, checkpoint, tokenizer, size),
    }

    def scorer(model):
        settings = {"tasks": tasks, "task_manager": manager, "limit": _PIQA_ROWS, "bootstrap_iters": 0}
        return lambda: [each["acc"] for each in simple_evaluate(model, **settings)["samples"][_PIQA]]

    print(f"\npiqa: {args.model} in {dtype} on {engine.describe()}; {_PIQA_ROWS} questions, batch {size}")
    compare(
        {name: scorer(model) for name, model in models.items()}, args.rounds, _PIQA_ROWS, "Questions/s", {}, args.device
    )


def compare(contenders, rounds, amount, unit, bytes_a_token, device):
    """The first contender is the one whose answer and speed the others are compared with.

    The bandwidth is measured in each round, since it moves with the host's other work as the contenders do.
    """
    first = {name: _timed(each) for name, each in tqdm(contenders.items(), "Warming up", leave=False, disable=None)}
    rates, bandwidths, meter = {name: [] for name in contenders}, [], bandwidth_meter(device)
    for _ in tqdm(range(rounds), "Timing", leave=False, disable=None):
        bandwidths.append(meter())
        for name, contender in contenders.items():
            rates[name].append(amount / _timed(contender)[0])
    peer, bandwidth = next(iter(contenders)), median(bandwidths)
    print(f"The memory reads {bandwidth / 1e9:.1f} GB/s.")
    print(f"| Contender | {unit} | Range | Times the first | Of the limit | First run, s | Same answer |")
    print("|---|---|---|---|---|---|---|")
    for name, (seconds, answer) in first.items():
        rate, spread = median(rates[name]), f"{min(rates[name]):.1f} to {max(rates[name]):.1f}"
        limit = bandwidth / bytes_a_token[name] if name in bytes_a_token else None
        share, same = f"{rate / limit:.0%} of {limit:.0f}" if limit else "", "yes" if answer == first[peer][1] else "no"
        ratio = rate / median(rates[peer])
        print(f"| {name} | {rate:.1f} | {spread} | {ratio:.2f} | {share} | {seconds:.1f} | {same} |", flush=True)


def _timed(work):
    started = time.perf_counter()
    result = work()
    return time.perf_counter() - started, result


if __name__ == "__main__":
    main()
