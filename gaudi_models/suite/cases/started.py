"""The cases of a server that the suite starts. Each start takes minutes, so there are few settings."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from gaudi_models.base.options import EMULATED
from gaudi_models.suite.cases.case import Case
from gaudi_models.suite.cases.matrix import vary
from gaudi_models.suite.cases.platform import Platform
from gaudi_models.suite.cases.workloads import PROMPTS, TRAFFIC, WARM_UP
from gaudi_models.suite.samples.specs import ModelSpec


def for_a_check(spec: ModelSpec, world_sizes: Sequence[int], chat: bool, platform: Platform) -> list[Case]:
    """All the traffic goes to a server that is small enough for each of its paths to run."""
    workloads = ["mixed", *TRAFFIC, *(["chat"] if chat else [])]
    cases = vary([_cramped(spec)], world_size=world_sizes, workload=workloads)
    if platform.on_gaudi:  # Without the prefix cache, vllm-gaudi reads its blocks in place, and moves them about.
        contiguous = replace(_cramped(spec), prefix_cache=False, bucketing="external")
        cases += vary([contiguous], world_size=world_sizes, workload=["arrivals", "blocks", "preemption"])
    # The user's prompts may be long, and they meet the server as it is shipped.
    as_shipped = [*([WARM_UP] if platform.on_gaudi else []), "mixed", *([PROMPTS] if spec.prompts else [])]
    return _placed(cases, platform) + vary(as_served([spec], world_sizes, platform), workload=as_shipped)


def output_cases(
    specs: Iterable[ModelSpec], world_sizes: Sequence[int], platform: Platform, thorough: bool
) -> list[Case]:
    """Thorough: fp32, an FP8 cache, and no prefix cache too."""
    cases = []
    for spec in specs:
        cases += for_a_check(spec, world_sizes, True, platform)
        bare = replace(Case(spec).plain(), bucketing="external" if platform.on_gaudi else "none")
        # vllm-gaudi runs every model in bf16, and its FP8 cache is Neural Compressor's.
        exact = [] if platform.on_gaudi else [replace(_cramped(spec), dtype="float32")]
        narrow = [] if platform.device == EMULATED else [replace(_cramped(spec), fp8_cache=True)]
        others = [
            *vary(exact, workload=["mixed", "blocks", "prefixes", "preemption"]),
            *vary(narrow, workload=["mixed", "prefixes"]),
            *vary([replace(bare, fast_path=_fast_path(platform) or "compile")], workload=["mixed", "arrivals"]),
        ]
        cases += _placed(vary(others, world_size=world_sizes), platform) if thorough else []
    return cases


def as_served(specs: Iterable[ModelSpec], world_sizes: Sequence[int], platform: Platform) -> list[Case]:
    """With the prefix cache, and with the device's fast path."""
    cases = (replace(Case(spec).plain(), prefix_cache=True, fast_path=_fast_path(platform)) for spec in specs)
    return _placed(vary(cases, world_size=world_sizes), platform)


def _cramped(spec: ModelSpec) -> Case:
    return replace(Case(spec).plain(), prefix_cache=True, chunked_prefill=True, small_cache=True)


def _fast_path(platform: Platform) -> str:
    """On a CPU, compiling takes longer than it saves."""
    if platform.on_gaudi:
        return "graphs" if platform.hpu_mode == "lazy" else "compile"
    return "" if platform.device == "cpu" else "graphs"


def _placed(cases: Iterable[Case], platform: Platform) -> list[Case]:
    """vllm-gaudi runs in eager mode unless it is told otherwise."""
    return replace(platform, hpu_mode=platform.hpu_mode or ("eager" if platform.on_gaudi else "")).in_each_mode(cases)
