"""Healthy runs on seeds and prompts that had no part in setting the limits."""

import random
from dataclasses import dataclass, replace

import torch

from gaudi_models.checkpoint import Checkpoint
from gaudi_models.suite.case import Case
from gaudi_models.suite.checkpoints.tiny import build_tiny
from gaudi_models.suite.output_case import OutputCase
from gaudi_models.suite.reference.outputs import record_requests
from gaudi_models.suite.reference.rows import Sweeps
from gaudi_models.suite.subjects import SMALL, TINY
from gaudi_models.suite.trials import Trial
from gaudi_models.suite.workloads import WORKLOADS


@dataclass(frozen=True)
class Variant:
    attention: str
    reuse_cache: bool
    bucketing: str
    world_size: int
    dtype: str
    threads: int
    batch: int

    def case(self, subject):
        return Case(subject, self.attention, self.reuse_cache, self.bucketing, self.world_size, self.dtype)


VARIANTS = (
    Variant("eager", False, "none", 1, "bfloat16", threads=2, batch=3),
    Variant("flash", True, "internal", 1, "bfloat16", threads=1, batch=1),
    Variant("flash_causal", False, "external", 1, "bfloat16", threads=2, batch=2),
    Variant("eager", True, "internal", 1, "bfloat16", threads=2, batch=1),
    Variant("flash", False, "internal", 1, "bfloat16", threads=2, batch=6),
    Variant("flash_causal", True, "none", 1, "bfloat16", threads=2, batch=3),
    Variant("flash", True, "internal", 1, "float32", threads=2, batch=3),
    Variant("eager", False, "external", 2, "bfloat16", threads=1, batch=3),
    Variant("flash_causal", True, "internal", 2, "bfloat16", threads=1, batch=2),
    Variant("flash", True, "internal", 4, "bfloat16", threads=1, batch=3),
)
# Checkpoints, each with prompts of its own. A tiny one also has weights of its own.
DRAWS = {
    **dict.fromkeys(TINY.values(), 7),
    TINY["qwen2_moe"]: 12,
    **dict.fromkeys(SMALL.values(), 2),
}


@dataclass(frozen=True)
class Draw:
    subject: object
    seed: int
    checkpoint: Checkpoint
    stored: list

    def output_case(self, suite, variant):
        _, setup, call = suite.prepare(suite.rig(variant.case(self.subject)))
        call(set_threads, variant.threads)
        case = OutputCase(self.checkpoint, replace(setup, folder=str(self.checkpoint.folder)), self.stored, call)
        case.trials = [_batch_of(variant.batch, request) for request in self.stored]
        return case


def set_threads(count: int) -> int:
    torch.set_num_threads(count)
    return count


def make_draw(subject, seed, passages, folder):
    chooser = random.Random(f"{subject.name} {seed}")
    plans = WORKLOADS["mixed"]
    if subject.tier == "tiny":
        (folder := folder / f"{subject.name}-{seed}").mkdir()
        build_tiny(subject.family, folder, seed=seed)
        checkpoint = Checkpoint(folder)
    else:
        checkpoint, plans = subject.checkpoint(), [replace(plans[0], max_new_tokens=32)]  # one request, for time
    plans = [replace(plan, texts=tuple(chooser.sample(passages, len(plan.lengths)))) for plan in plans]
    sweeps = Sweeps(checkpoint, f"Reference for {subject.name}, seed {seed}")
    stored = record_requests(checkpoint, {"mixed": plans}, sweeps, ("float32", "bfloat16"))["mixed"]
    return Draw(subject, seed, checkpoint, stored)


def _batch_of(size, stored):
    rows = (stored.rows * 2)[:size]
    return Trial(replace(replace(stored, rows=rows).request(), pad_to=stored.request().prompt_width), rows)
