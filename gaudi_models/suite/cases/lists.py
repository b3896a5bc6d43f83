"""The cases that each tier takes from the matrix, and those of its features and quantised formats.

The tiny ones are of the core families.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from gaudi_models.base.options import EMULATED, EMULATED_CARDS, HPU_MODES
from gaudi_models.suite.cases.case import AXES, SEEDED_ADAPTERS, WORLD_SIZES, Case
from gaudi_models.suite.cases.matrix import cells, cover, one_each, vary
from gaudi_models.suite.cases.platform import Platform
from gaudi_models.suite.cases.run_flags import flagged_case
from gaudi_models.suite.cases.workloads import FINETUNE, FRESH, MEASURE, PROMPTS, SEARCHES, TRAFFIC
from gaudi_models.suite.samples.specs import (
    BARE,
    CORE,
    FULL,
    ODD,
    SEGMENTERS,
    SMALL,
    SMALL_GPTQ,
    SPECS,
    TINY,
    TINY_GPTQ,
    ModelSpec,
)

_TINY, _ODD, _BARE, _GPTQ = ([specs[family] for family in CORE] for specs in (TINY, ODD, BARE, TINY_GPTQ))
_FAST_PATHS = ("graphs", "decode_graphs", "compile")
_COMPILED_ON_A_CPU = {
    1: ("llama", "qwen2_moe", "gemma", "gemma2"),
    2: ("mistral", "qwen3_moe"),
    4: ("qwen2",),
    8: ("qwen2_moe",),
}
FP8_METHODS = [method for method in AXES["fp8"] if method]
_USUAL, _PER_CHANNEL = FP8_METHODS[0], FP8_METHODS[-1]
_CELLS = 15  # attention paths times cache modes
ODD_HEADS = 6  # No more ranks can share an odd checkpoint.
_SEVERAL = WORLD_SIZES[1:]
_FAR_FAMILIES = ("llama", "qwen3", "qwen3_moe", "mistral", "qwen2")  # Between them they run every path and cache mode.
_ALL_DTYPES = list(AXES["dtype"])


def tiny(world_sizes: Sequence[int], nightly: bool, platform: Platform) -> list[Case]:
    """`world_sizes` are those that the user asked for, if any. Each of those gets every cell."""
    specs, cases = _TINY, []
    for size in world_sizes or (1,):
        cases += platform.in_turns(
            fast_paths(specs, size) if world_sizes else _worth_compiling(size, nightly, platform)
        )
        cases += platform.in_turns(_chats(specs, size))
        # A pairwise cover of the later axes on one rank; on more, each value once.
        layer, strength = _cells(specs, [size], platform), 2 if size == 1 else 1
        cases += layer + _later_axes(layer, strength, nightly or bool(world_sizes), platform)
        if size == 1 and not platform.on_gaudi:
            cases += platform.in_turns([Case(specs[0], "eager", softmax="bf16")])
    if world_sizes:
        return cases
    cases += cover(_cells(specs, (2, 4), platform))
    graphs = Case(TINY["qwen2_moe"], world_size=2, fast_path="decode_graphs")
    cases += platform.in_turns([graphs, *_chats(specs[:1], 2)])
    if nightly:
        cases += cover(_cells(specs, [8], platform), 1) + _later_axes(
            _cells(specs, _SEVERAL, platform), 1, False, platform
        )
        for size in _SEVERAL:
            cases += platform.in_turns(_worth_compiling(size, nightly, platform))
            cases += platform.in_turns(_share(_chats(specs, size), size)[:1])
    return cases


def _later_axes(layer: Sequence[Case], strength: int, thorough: bool, platform: Platform) -> list[Case]:
    long = vary(layer, workload=["long"], trim_logits=[True, False])
    cases = cover(long, 1) + (cover(long, strength) if thorough else [])
    if platform.on_gaudi:
        cases += cover(_kernel_choices(layer), strength)
        cases += cover(vary(layer, fast_path=["graphs", "decode_graphs"]), strength)
        cases += cover(vary(layer, fast_path=["compile"]), strength=1)
    return cases


def _share(cases: Sequence[Case], world_size: int) -> list[Case]:
    """In the nightly, 2, 4 and 8 ranks each take a third of the families."""
    return list(cases[_SEVERAL.index(world_size) :: len(_SEVERAL)] if world_size > 1 else cases)


def edges(world_sizes: Sequence[int], nightly: bool, platform: Platform) -> list[Case]:
    """On one rank, each attention path meets each cache mode in each dtype. On more, the checkpoints take turns."""
    every, cases = [*_ODD, *_TINY], []
    for size in world_sizes or (WORLD_SIZES if nightly else (1, 2, 4)):
        if size == 1:
            cases += vary([*_dealt(every, "float32"), *_dealt(every[::-1], "bfloat16")[:_CELLS]], workload=["edges"])
            cases += vary(one_each(_BARE, 1), dtype=["float32"])
            far = one_each([TINY[family] for family in _FAR_FAMILIES], 1, turn=1)
            cases += vary(far[: 1 if platform.device == EMULATED else None], workload=["far_edges"])
            # With a vocabulary of real size, or on the emulator, the farthest edges would take many minutes.
            if nightly and platform.device != EMULATED:
                cases += vary(one_each([spec for spec in every if spec != ODD["llama"]], 1), workload=[FRESH])
        else:
            specs = _TINY if size > ODD_HEADS else _ODD
            cases += vary(one_each(specs if world_sizes else specs[size - 2 :: 5], size, size), workload=["edges"])
    return platform.in_turns(cases)


def _dealt(specs: Sequence[ModelSpec], dtype: str) -> list[Case]:
    """Three paths and five cache modes come round together only after every pair has been dealt."""
    return [replace(case, dtype=dtype, trim_logits=bool(turn % 4)) for turn, case in enumerate(one_each(specs, 1), 1)]


def features_at_the_edges(quantized: bool) -> list[Case]:
    if quantized:
        cases = [Case(TINY["qwen3_moe"], fp8=_USUAL, flash_fp8=True), Case(TINY_GPTQ["mixtral"], dtype="float32")]
        measured = [Case(TINY[family], dtype="float32", trim_logits=False) for family in ("qwen2_moe", "gemma2")]
        return [*vary(cases, workload=["edges"]), *vary(measured, workload=[MEASURE]), Case(ODD["gemma2"], fp8=_USUAL)]
    cases = [Case(TINY["qwen2"], dtype="float32", adapter=kind) for kind in SEEDED_ADAPTERS]
    cases.append(Case(TINY["gemma"], dtype="float32", input_embeds=True, batch_split=True))
    others = [
        Case(TINY["mistral"], workload="beams", input_embeds=True),
        Case(ODD["gemma2"], adapter="lora"),
        Case(ODD["gemma"], workload="long"),  # Only a row of its own takes dynamic rope past its trained length.
    ]
    return vary(cases, workload=["edges"]) + vary(others, dtype=["float32"])


def small(world_sizes: Sequence[int], thorough: bool, nightly: bool, platform: Platform) -> list[Case]:
    """Thorough: every pair of values. The nightly has each family on one rank, and one on each larger number."""
    specs = SPECS["small"]
    taste = [Case(SMALL["llama"], "flash_causal"), Case(SMALL["gemma"], "eager", False, "external", 1, "float32")]
    if thorough:
        sizes = world_sizes or WORLD_SIZES
        # The fault that this suite starts from: large scores, bf16, four ranks.
        large_scores = vary([Case(SMALL["qwen2_moe"], world_size=4)], attention=["eager", "flash"])
        is_short = nightly and not world_sizes
        cases = platform.in_turns(
            _chats(specs[:1] if is_short else specs, sizes[0]) + (large_scores if 4 in sizes else [])
        )
        cases += platform.in_turns([Case(SMALL["llama"], world_size=sizes[0], workload="edges")])
        cases += as_served([SMALL["llama"]], sizes[:1], platform)
        if not is_short:
            return cases + cover(_cells(specs, sizes, platform))
        sharded = [_share(one_each(specs, size, size), size)[0] for size in _SEVERAL]
        return cases + platform.in_turns([*taste, *one_each(specs, 1), *sharded])
    if world_sizes:
        return platform.in_turns(vary(map(Case, specs), world_size=world_sizes))
    return platform.in_turns(taste)


def real(spec: ModelSpec, world_sizes: Sequence[int], platform: Platform) -> list[Case]:
    cases = cover(_cells([spec], world_sizes, platform))
    for size in world_sizes:
        long = Case(spec, "flash_causal", world_size=size, workload="long")
        generated = Case(
            spec, world_size=size, workload=FRESH if spec.tier == "full" and platform.device == "hpu" else "edges"
        )
        cases += platform.in_turns([*fast_paths([spec], size), *_chats([spec], size), long, generated])
    return cases + (as_served([spec], world_sizes, platform) if platform.on_gaudi else [])


def as_served(specs: Iterable[ModelSpec], world_sizes: Sequence[int], platform: Platform) -> list[Case]:
    """The fast path of each mode."""
    paths = ["graphs", "compile"] if platform.on_gaudi else ["graphs"]
    return platform.in_each_mode(vary(map(Case, specs), world_size=world_sizes, fast_path=paths))


def for_a_check(spec: ModelSpec, ranks: int, chat: bool, platform: Platform) -> list[Case]:
    """Each attention path in each dtype, each cache mode, graphs, several ranks and the edges."""
    fast_paths = ["decode_graphs", "compile"] if platform.on_gaudi else ["decode_graphs"]
    cases = [*one_each([spec] * 6, 1), *vary([Case(spec)], fast_path=fast_paths), Case(spec, world_size=ranks)]
    return platform.in_turns([*cases, Case(spec, workload="edges"), *(_chats([spec], 1) if chat else [])])


def own_prompts(spec: ModelSpec, world_sizes: Sequence[int], platform: Platform) -> list[Case]:
    """The user's prompts run in bf16 as they are served, and once in fp32, whose limits are far tighter."""
    cases = [*vary([Case(spec)], world_size=world_sizes), Case(spec, world_size=world_sizes[0], dtype="float32")]
    return platform.in_turns(vary(cases, workload=[PROMPTS])) if spec.prompts else []


def as_configured(spec: ModelSpec, platform: Platform) -> Case | None:
    """Returns the one way in which the model runs, if a server or the user's own flags settle that."""
    if platform.engine.server:
        return Case(spec, dtype=platform.engine.server.dtype).plain()
    return flagged_case(spec, platform.device) if spec.run_flags else None


def each_workload(case: Case, world_sizes: Sequence[int], chat: bool, platform: Platform) -> list[Case]:
    """This is the whole list of a model that runs in one way, as a server does."""
    own = TRAFFIC if platform.engine.client else ("long", "edges")
    workloads = ["mixed", *own, *(["chat"] if chat else []), *([PROMPTS] if case.spec.prompts else [])]
    return platform.in_each_mode(vary([case], world_size=world_sizes, workload=workloads))


def on_the_emulator() -> list[Case]:
    """What gates a change on a host with no card: every pair of values on one rank, every value on four."""

    def on_emulator(world_size: int) -> list[Case]:
        return vary(cells(_TINY, [world_size]), hpu_mode=HPU_MODES, emulated_card=list(EMULATED_CARDS))

    cases = cover(vary(on_emulator(1), fast_path=["", "graphs", "decode_graphs"]))
    cases += cover(_kernel_choices(on_emulator(1)), strength=1)
    cases += cover(vary(on_emulator(4), fast_path=["", "graphs"]), strength=1)
    lazy, eager = (Platform.emulated(mode) for mode in HPU_MODES)
    cases += lazy.in_turns([Case(TINY["gemma"], fast_path="graphs", workload="chat")])
    cases += lazy.in_turns([Case(ODD["qwen3_moe"], "flash_causal", fast_path="graphs", workload="edges")])
    cases += eager.in_turns([Case(ODD["qwen2"], dtype="float32", workload="edges")])
    return cases + eager.in_turns([Case(TINY["qwen2_moe"], "flash_causal", fast_path="compile")])


def _cells(specs: Iterable[ModelSpec], world_sizes: Sequence[int], platform: Platform) -> list[Case]:
    return platform.in_each_mode(cells(specs, world_sizes))


def _worth_compiling(world_size: int, nightly: bool, platform: Platform) -> list[Case]:
    """Each rank compiles for itself, and on a CPU that is C++, so the families take turns."""
    takes_all = world_size == 1 and (nightly or platform.device != "cpu")
    cases = fast_paths(_TINY, world_size)
    return [case for case in cases if takes_all or case.spec.family in _COMPILED_ON_A_CPU[world_size]]


def _kernel_choices(cases: Iterable[Case]) -> list[Case]:
    return vary(cases, softmax=list(AXES["softmax"]), recompute=[False, True], fused_ops=[True, False])


def fast_paths(specs: Sequence[ModelSpec], world_size: int) -> list[Case]:
    """Compiling is slow, so each world size has one case a family, and the sizes take turns."""
    turn = WORLD_SIZES.index(world_size)
    cases = one_each(specs, world_size, turn)
    return [replace(case, fast_path=_FAST_PATHS[(index + 2 * turn) % 3]) for index, case in enumerate(cases)]


def _chats(specs: Sequence[ModelSpec], world_size: int) -> list[Case]:
    return [Case(spec, world_size=world_size, workload="chat") for spec in specs]


FEATURES: tuple[dict[str, Any], ...] = (
    *({"workload": name} for name in ("beams", "contrastive", "penalties")),
    *({"adapter": kind} for kind in SEEDED_ADAPTERS),
    {"input_embeds": True},
    {"batch_split": True},
    {"workload": "processors"},
)
_DTYPES = ("float32", "bfloat16")


def generation(world_size: int, thorough: bool) -> list[Case]:
    """Thorough: each feature on each family, and so in each cache mode. If not, the families take turns."""
    rounds = (
        [replace(case, **feature) for case in one_each(_TINY, world_size, turn + world_size)]
        for turn, feature in enumerate(FEATURES)
    )
    by_feature = [
        cases if thorough else [cases[(2 * turn + world_size) % len(cases)]] for turn, cases in enumerate(rounds)
    ]
    # Only in fp32 are a search's choices held to the reference's.
    return [
        replace(case, dtype="float32") if case.workload in SEARCHES and index % 3 < 2 else case
        for cases in by_feature
        for index, case in enumerate(cases)
    ]


def beams_in_each_cache_mode() -> list[Case]:
    return [replace(case, workload="beams", dtype="float32") for case in one_each(_TINY[:5], 1)]


def with_no_kv_cache() -> list[Case]:
    """Every step runs the whole text again, as tokens or as embeddings."""
    ways: list[dict[str, Any]] = [{}, {"workload": "beams"}, {"workload": "contrastive"}, {"input_embeds": True}]
    return [
        replace(
            case, reuse_cache=False, bucketing=("none", "external")[turn % 2], kv_cache=False, dtype="float32", **way
        )
        for turn, (case, way) in enumerate(zip(one_each(_TINY, 1), ways, strict=False), 1)
    ]


def on_fast_paths() -> list[Case]:
    """For a Gaudi, real or emulated, where a shape that changes would be compiled anew."""
    cases = zip(_TINY, FEATURES[:-1], strict=False)  # The processors run on the host.
    return [Case(spec, fast_path="graphs", **feature) for spec, feature in cases]


def training(specs: Sequence[ModelSpec], world_sizes: Sequence[int], platform: Platform, thorough: bool) -> list[Case]:
    """Thorough: every pair of values. If not, every value, and every family on one rank."""
    base = [Case(spec, reuse_cache=False, bucketing="none") for spec in specs]
    ways = {"training": list(filter(None, AXES["training"])), "world_size": world_sizes}
    every = vary(base, **ways, attention=list(AXES["attention"]), dtype=_DTYPES, checkpointing=[False, True])
    every = platform.in_each_mode(every)
    alone = [case for case in every if case.training == "plain"]
    if platform.on_gaudi:
        alone = vary(alone, recompute=[False, True], fused_ops=[True, False])
    cases = [*cover(alone, 1 + thorough), *cover([case for case in every if case.training != "plain"], 1 + thorough)]
    return cases + cover(vary(every if thorough else alone[: len(alone) // len(specs)], workload=[FINETUNE]), 1)


def segmentation(tier: str, platform: Platform, compiles: bool) -> list[Case]:
    paths = ["", *(["graphs", "compile"] if compiles else [])]
    cases = [Case(SEGMENTERS[tier], dtype="float32"), *vary([Case(SEGMENTERS[tier])], fast_path=paths)]
    return platform.in_each_mode(cases)


def quantized_quick() -> list[Case]:
    """Each family in FP8 and in GPTQ, and each way of sharding them."""
    cases = _fp8_in_turns(1) + _gptq_in_turns(1) + [Case(TINY["mistral"], "flash_causal", workload="tiled")]
    cases += [
        Case(TINY["gemma2"], bucketing="none", dtype="float32", workload="tiled"),  # One layer has no window.
        Case(TINY["qwen2_moe"], world_size=2, fp8=_PER_CHANNEL, flash_fp8=True),
        Case(TINY["gemma"], world_size=4, fp8=_USUAL),
    ]
    return [*cases, Case(TINY_GPTQ["llama"], world_size=4), Case(TINY_GPTQ["qwen2_moe"], world_size=2)]


def quantized_on_the_emulator() -> list[Case]:
    gaudi2, gaudi3 = ({"hpu_mode": "lazy", "emulated_card": "gaudi2"}, {"hpu_mode": "eager", "emulated_card": "gaudi3"})
    placed = (
        (Case(TINY["llama"], "flash_causal", fast_path="graphs", fp8=_USUAL, flash_fp8=True), gaudi2),
        (Case(TINY["qwen2_moe"], "eager", False, "external", fp8=_PER_CHANNEL), gaudi3),
        (Case(TINY["qwen3_moe"], bucketing="none", fast_path="compile", fp8=_USUAL), gaudi3),
        (Case(TINY_GPTQ["llama"], fast_path="graphs"), gaudi2),
        (Case(TINY_GPTQ["qwen2"]), gaudi2),
    )
    return [replace(case, **place) for case, place in placed]  # type: ignore[arg-type]


def quantized_tiny(asked: Sequence[int], nightly: bool) -> list[Case]:
    """`asked` are the world sizes that the user named, if any."""
    world_sizes = asked or WORLD_SIZES
    each_family = {size: _fp8_in_turns(size) + _gptq_in_turns(size) for size in world_sizes}
    cases = [case for size, each in each_family.items() for case in (each if asked else _share(each, size))]
    if not nightly:
        return cases
    cases += [] if asked else quantized_quick()
    first = world_sizes[0]
    cases += cover(vary(cells(_TINY, [first]), fp8=FP8_METHODS, flash_fp8=[False, True]))
    cases += cover(vary(cells(_GPTQ, asked or [1]), dtype=_ALL_DTYPES))
    singles = [
        Case(TINY["qwen2_moe"], fast_path="decode_graphs", fp8=_USUAL, flash_fp8=True),
        Case(TINY["llama"], "eager", fast_path="compile", fp8=_PER_CHANNEL),
        Case(TINY["gemma"], workload="chat", fp8=_USUAL),
        Case(TINY_GPTQ["llama"], fast_path="graphs"),
        Case(TINY_GPTQ["qwen2_moe"], dtype="float16", fast_path="decode_graphs"),
        Case(TINY_GPTQ["gemma"], workload="chat"),
    ]
    cases += vary(singles, world_size=[first])
    tiled = [
        *one_each(_TINY, first),
        Case(TINY["llama"], world_size=world_sizes[-1], fp8=_USUAL, flash_fp8=True),
        Case(TINY["llama"], "eager", world_size=first, fp8="unit_scale"),  # whose range a long context leaves first
    ]
    # A Gaudi warms up every bucket below a prompt's, so only Mistral, whose window makes that cheap, has buckets.
    tiled = [case if case.spec.family == "mistral" else replace(case, bucketing="none") for case in tiled]
    return cases + vary(tiled, workload=["tiled"]) + _32k(TINY["mistral"], first)


def quantized_small(world_sizes: Sequence[int]) -> list[Case]:
    """Real outliers."""
    first, last = world_sizes[0], world_sizes[min(1, len(world_sizes) - 1)]
    cases = [Case(SMALL["llama"], world_size=size, fp8=_USUAL, flash_fp8=True) for size in (first, last)]
    return [*cases, Case(SMALL_GPTQ, world_size=first, dtype="float16"), Case(SMALL_GPTQ, "eager", world_size=last)]


def quantized_real(specs: Iterable[ModelSpec], world_sizes: Sequence[int]) -> list[Case]:
    return vary([Case(spec, "flash_causal", fp8=_USUAL, flash_fp8=True) for spec in specs], world_size=world_sizes)


def full_long(world_size: int) -> list[Case]:
    return [case for spec in FULL if spec.family == "mistral" for case in _32k(spec, world_size)]


def _32k(spec: ModelSpec, world_size: int) -> list[Case]:
    """In FP8, without flash attention and with it."""
    case = Case(spec, "eager", True, "none", world_size, fast_path="graphs", workload="32k", softmax="bf16", fp8=_USUAL)
    return [case, replace(case, attention="flash_causal", recompute=True)]


def _fp8_in_turns(world_size: int) -> list[Case]:
    turn = world_size.bit_length()
    return [
        replace(
            case,
            dtype="bfloat16",
            fp8=FP8_METHODS[index % len(FP8_METHODS)],
            flash_fp8=case.attention != "eager" and index % 2 == 1,
        )
        for index, case in enumerate(one_each(_TINY, world_size, turn), turn - 1)
    ]


def _gptq_in_turns(world_size: int) -> list[Case]:
    turn = world_size.bit_length()
    cases = one_each(_GPTQ, world_size, turn)
    return [replace(case, dtype=_ALL_DTYPES[index % len(_ALL_DTYPES)]) for index, case in enumerate(cases, turn)]
