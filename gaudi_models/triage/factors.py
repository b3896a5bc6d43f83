"""The parts of a set-up that a failure may depend on, and how to do without each."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from gaudi_models.base.options import RunOptions
from gaudi_models.suite.cases.scenario import Scenario


@dataclass(frozen=True)
class Factor:
    name: str
    present: Callable[[Scenario], bool]
    removed: Callable[[Scenario], Scenario]  # raises OptionError if another option cannot do without it
    costly: bool = False  # to try, since it takes new ranks or a compiler


def _option(name: str, present: Callable[[RunOptions], Any], changes: dict[str, Any], **more: Any) -> Factor:
    def removed(scenario: Scenario) -> Scenario:
        return scenario.with_options(**changes)

    return Factor(name, lambda scenario: bool(present(scenario.options)), removed, **more)


def _fused(op: str, name: str) -> Factor:
    def present(scenario: Scenario) -> bool:
        if not scenario.options.on_gaudi or op in scenario.options.plain_ops:
            return False
        # Families spell the key differently, as in num_local_experts and n_routed_experts.
        return op != "experts" or "_experts" in str(scenario.spec.files(weights=False).settings)

    def removed(scenario: Scenario) -> Scenario:
        return replace(scenario, options=scenario.options.with_plain_ops((op,)))

    return Factor(name, present, removed)


RANKS = Factor(
    "TP", lambda scenario: scenario.world_size > 1, lambda scenario: replace(scenario, world_size=1), costly=True
)
KV_CACHE = _option("the KV cache", lambda options: options.use_kv_cache, {"use_kv_cache": False})
DEVICE = _option(
    "the device",
    lambda options: options.device != "cpu",
    {"device": "cpu", "hpu_mode": "", "plain_ops": ()},
    costly=True,
)
# What costs most to run goes first, and an option goes before the one that it depends on.
FLAGS = (
    _option("graphs", lambda options: options.graphs, {"graphs": False, "limit_graphs": False}, costly=True),
    _option("compile", lambda options: options.compile, {"compile": False, "static_compile": False}, costly=True),
    RANKS,
    _option(
        "the split batch",
        lambda options: max(options.batch_split, options.decode_batch_split) > 1,
        {"batch_split": 1, "decode_batch_split": 1},
    ),
    _option("the FP8 cache", lambda options: options.fp8_cache, {"fp8_cache": False, "engine_rounds": ()}, costly=True),
    _option("the prefix cache", lambda options: options.prefix_cache, {"prefix_cache": False}, costly=True),
    _option("chunked prefill", lambda options: options.chunked_prefill, {"chunked_prefill": False}, costly=True),
    _option("the small cache", lambda options: options.small_cache, {"small_cache": False}, costly=True),
    _option("input_embeds", lambda options: options.input_embeds, {"input_embeds": False}),
    _option("the adapter", lambda options: options.adapter, {"adapter": ""}),
    _option("reuse_cache", lambda options: options.reuse_cache, {"reuse_cache": False}),
    _option("buckets", lambda options: options.bucket_size, {"bucket_size": 0, "bucket_internal": False}),
    _option("bucket_internal", lambda options: options.bucket_internal, {"bucket_internal": False}),
    _option("untrimmed logits", lambda options: not options.trim_logits, {"trim_logits": True}),
    _option("recompute", lambda options: options.recompute, {"recompute": False}),
    _option("the fast softmax", lambda options: options.fast_softmax, {"fast_softmax": False}),
    _option("softmax_bf16", lambda options: options.softmax_bf16, {"softmax_bf16": False}),
    _option("flash attention's FP8", lambda options: options.flash_fp8, {"flash_fp8": False}),
    _option("FP8", lambda options: options.quantizes, {"fp8": None}),
    _option("float16", lambda options: options.dtype == "float16", {"dtype": "float32"}),
    _option("bf16", lambda options: options.dtype == "bfloat16", {"dtype": "float32"}),
    _option("the causal flag", lambda options: options.attention == "flash_causal", {"attention": "flash"}),
    _option("flash", lambda options: options.attention != "eager", {"attention": "eager"}),
)
# After the requests have shrunk, since a run without the cache is slow.
LAST = (
    KV_CACHE,
    DEVICE,
    _fused("rope", "the fused RoPE"),
    _fused("rms_norm", "the fused RMSNorm"),
    _fused("experts", "the fused experts"),
)
