"""Healthy runs on independent draws of weights, prompts, settings and rounding."""

import random
from dataclasses import dataclass, replace

from gaudi_models.runtime.models.checkpoint import DecoderCheckpoint
from gaudi_models.suite.cases.case import Case
from gaudi_models.suite.cases.workloads import WORKLOADS
from gaudi_models.suite.gates.outputs.expected import ExpectedRequest
from gaudi_models.suite.gates.outputs.gate import OutputCase
from gaudi_models.suite.gates.ranks import ranks_for
from gaudi_models.suite.reference.outputs import record_requests
from gaudi_models.suite.reference.rows import ReferenceModel
from gaudi_models.suite.samples.specs import TINY
from gaudi_models.suite.samples.tiny import build_tiny
from tests.detection import roundings


@dataclass(frozen=True)
class Variant:
    attention: str
    reuse_cache: bool
    bucketing: str
    world_size: int
    dtype: str
    batch: int

    def case(self, spec):
        return Case(spec, self.attention, self.reuse_cache, self.bucketing, self.world_size, self.dtype)


VARIANTS = (
    Variant("eager", False, "none", 1, "bfloat16", batch=3),
    Variant("flash", True, "internal", 1, "bfloat16", batch=1),
    Variant("flash_causal", False, "external", 1, "bfloat16", batch=2),
    Variant("eager", True, "internal", 1, "bfloat16", batch=1),
    Variant("flash", False, "internal", 1, "bfloat16", batch=6),
    Variant("flash_causal", True, "none", 1, "bfloat16", batch=3),
    Variant("flash", True, "internal", 1, "float32", batch=3),
    Variant("eager", False, "external", 2, "bfloat16", batch=3),
    Variant("flash_causal", True, "internal", 2, "bfloat16", batch=2),
    Variant("flash", True, "internal", 4, "bfloat16", batch=3),
)
USUAL, SPLIT, TWICE = None, f"{roundings.__name__}:products_in_eight_parts", f"{roundings.__name__}:twice_the_noise"
ROUNDINGS = {USUAL: "as this CPU rounds", SPLIT: "products in eight parts", TWICE: "twice the noise"}


@dataclass(frozen=True)
class Draw:
    """One run, with weights and prompts of its own."""

    seed: int
    spec: object
    variant: Variant
    rounding: str | None

    @classmethod
    def of(cls, seed):
        chooser, rounding = random.Random(seed), list(ROUNDINGS)[seed % len(ROUNDINGS)]
        variants = [each for each in VARIANTS if rounding is USUAL or each.dtype == "bfloat16"]
        return cls(seed, chooser.choice(list(TINY.values())), chooser.choice(variants), rounding)

    def output_case(self, suite, passages, folder):
        chooser, plans = random.Random(f"prompts {self.seed}"), WORKLOADS["mixed"]
        build_tiny(self.spec.family, folder, seed=self.seed)
        checkpoint, variant = DecoderCheckpoint(folder), self.variant
        plans = [replace(plan, texts=tuple(chooser.sample(passages, len(plan.lengths)))) for plan in plans]
        stored = record_requests(checkpoint, {"mixed": plans}, ReferenceModel(checkpoint, "Reference"), [variant.dtype])
        workers = suite.with_fault(self.rounding).workers
        setup, call = ranks_for(suite.scenario(variant.case(self.spec)), suite.references, workers)
        case = OutputCase(checkpoint, replace(setup, folder=str(folder)), stored["mixed"], call, shows_texts=False)
        case.expected = [_batch_of(variant.batch, request) for request in case.stored]
        return case


def _batch_of(size, stored):
    rows = (stored.rows * 2)[:size]
    return ExpectedRequest(replace(replace(stored, rows=rows).request(), pad_to=stored.request().prompt_width), rows)
