"""Healthy runs on seeds and prompts that had no part in setting the limits."""

import random
from dataclasses import dataclass, replace

import torch

from gaudi_models.runtime.models.checkpoint import DecoderCheckpoint
from gaudi_models.suite.cases.case import Case
from gaudi_models.suite.cases.workloads import WORKLOADS
from gaudi_models.suite.gates.outputs.expected import ExpectedRequest
from gaudi_models.suite.gates.outputs.gate import OutputCase
from gaudi_models.suite.gates.ranks import ranks_for
from gaudi_models.suite.reference.outputs import record_requests
from gaudi_models.suite.reference.rows import ReferenceModel
from gaudi_models.suite.samples.specs import SMALL, TINY
from gaudi_models.suite.samples.tiny import build_tiny


@dataclass(frozen=True)
class Variant:
    attention: str
    reuse_cache: bool
    bucketing: str
    world_size: int
    dtype: str
    threads: int
    batch: int

    def case(self, spec):
        return Case(spec, self.attention, self.reuse_cache, self.bucketing, self.world_size, self.dtype)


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
    spec: object
    seed: int
    checkpoint: DecoderCheckpoint
    stored: list

    def output_case(self, suite, variant):
        setup, call = ranks_for(suite.scenario(variant.case(self.spec)), suite.references, suite.workers)
        call(set_threads, variant.threads)
        case = OutputCase(self.checkpoint, replace(setup, folder=str(self.checkpoint.folder)), self.stored, call)
        case.expected = [_batch_of(variant.batch, request) for request in self.stored]
        return case


def set_threads(count: int) -> int:
    torch.set_num_threads(count)
    return count


def make_draw(spec, seed, passages, folder):
    chooser = random.Random(f"{spec.name} {seed}")
    plans = WORKLOADS["mixed"]
    if spec.tier == "tiny":
        (folder := folder / f"{spec.name}-{seed}").mkdir()
        build_tiny(spec.family, folder, seed=seed)
        checkpoint = DecoderCheckpoint(folder)
    else:
        checkpoint, plans = spec.checkpoint(), [replace(plans[0], max_new_tokens=32)]  # one request, for time
    plans = [replace(plan, texts=tuple(chooser.sample(passages, len(plan.lengths)))) for plan in plans]
    reference_model = ReferenceModel(checkpoint, f"Reference for {spec.name}, seed {seed}")
    stored = record_requests(checkpoint, {"mixed": plans}, reference_model, ("float32", "bfloat16"))["mixed"]
    return Draw(spec, seed, checkpoint, stored)


def _batch_of(size, stored):
    rows = (stored.rows * 2)[:size]
    return ExpectedRequest(replace(replace(stored, rows=rows).request(), pad_to=stored.request().prompt_width), rows)
