"""Estimates what the reference costs for a recording of a large model.

One layer and the head are timed at their real shapes. A narrow model of the real depth counts how often each runs.
"""

import argparse
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from benchmarks.random_weights import RandomCheckpoint
from benchmarks.works import SHAPES
from gaudi_models.inputs.checkpoint import Checkpoint
from gaudi_models.suite.reference.rows import DIRECTIONS_BUDGET, ReferenceModel, Row

_ROWS, _PROMPT_TOKENS, _STEPS = 6, 16, 64
_NARROW = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 1, "num_key_value_heads": 1}
_DENSE = [name for name, settings in SHAPES.items() if settings["model_type"] in ("llama", "mistral")]
_SHIFTS = {"bfloat16": (0, 1)}  # as a recording of this many steps has


def judge_one_row(settings, share_of_the_budget):
    """Returns the tokens that went through the layers and through the head, and the seconds in each."""
    tokens, seconds, starts = Counter(), Counter(), {}

    def start(module, _):
        starts[module] = time.perf_counter()

    def stop(module, inputs, _):
        is_head = getattr(module, "out_features", 0) == settings["vocab_size"]
        if is_head or type(module).__name__.endswith("DecoderLayer"):
            tokens[part := "head" if is_head else "layers"] += inputs[0].shape[:-1].numel()
            seconds[part] += time.perf_counter() - starts[module]

    with tempfile.TemporaryDirectory() as scratch:
        drawn = RandomCheckpoint(Path(scratch, "model"), settings)
        weights = {name: drawn.view(name).bfloat16() for name in drawn.tensor_files}
        save_file(weights, drawn.folder / "model.safetensors")
        del weights
        checkpoint, text = Checkpoint(drawn.folder), torch.randint(1000, (_PROMPT_TOKENS + _STEPS,)).tolist()
        budget = share_of_the_budget * checkpoint.architecture.weight_count / _ROWS
        reference = ReferenceModel(checkpoint, "Reference", budget=budget)
        reference.run("probing", lambda *_: None, [])
        with register_module_forward_pre_hook(start), register_module_forward_hook(stop):
            reference.measure([Row(text[:_PROMPT_TOKENS], text[_PROMPT_TOKENS:])], _SHIFTS)
    return tokens, seconds


def estimate(settings):
    """Returns the passes through all layers that one row takes, and the seconds for all rows."""
    with tempfile.TemporaryDirectory() as scratch:
        weights = RandomCheckpoint(Path(scratch, "model"), settings).architecture.weight_count
    needed, _ = judge_one_row(settings | _NARROW, DIRECTIONS_BUDGET / weights)
    timed, seconds = judge_one_row(settings | {"num_hidden_layers": 1}, 0)
    passes = needed["layers"] / settings["num_hidden_layers"] / (_PROMPT_TOKENS + _STEPS - 1)
    return passes, _ROWS * sum(seconds[part] * needed[part] / timed[part] for part in needed)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=_DENSE, default=["Llama-2-7B", "Llama-2-70B"])
    names = parser.parse_args().shapes
    print(f"| Shape | Passes for each row | Minutes for {_ROWS} rows of {_STEPS} steps |\n|---|---|---|")
    for name in names:
        passes, seconds = estimate(SHAPES[name])
        print(f"| {name} | {passes:.0f} | {seconds / 60:.0f} |", flush=True)


if __name__ == "__main__":
    main()
