"""The cases of the families outside the core. The core's covers test the shared decoder, so these lists are short.

A reference that is not stored takes far longer than a case, so plain `pytest` keeps to those that are.
"""

from collections.abc import Sequence
from dataclasses import replace

from gaudi_models.suite.cases.case import WORLD_SIZES, Case
from gaudi_models.suite.cases.lists import FEATURES, FP8_METHODS, ODD_HEADS, fast_paths
from gaudi_models.suite.cases.matrix import cells, one_each, vary
from gaudi_models.suite.cases.platform import Platform
from gaudi_models.suite.cases.workloads import FINETUNE, MEASURE
from gaudi_models.suite.samples.specs import BARE, CORE, ODD, TINY, TINY_GPTQ

_FAMILIES = [family for family in TINY if family not in CORE]
_TINY, _ODD, _BARE, _GPTQ = ([specs[family] for family in _FAMILIES] for specs in (TINY, ODD, BARE, TINY_GPTQ))


def output_cases(world_sizes: Sequence[int], nightly: bool, platform: Platform) -> list[Case]:
    """`world_sizes` are those that the user asked for, if any. Each of those gets every cell and feature."""
    sizes = world_sizes or (1,)
    cases = [case for size in sizes for case in _with_stored_references(size)]
    for size in () if world_sizes else WORLD_SIZES[1:] if nightly else (2, 4):
        cases += one_each(_TINY, size, size)
    for size in sizes if world_sizes or nightly else ():
        cases += _thorough(size, platform, with_each_feature=bool(world_sizes))
    if nightly and not world_sizes:
        cases += one_each(_GPTQ, 4) + (_in_fp8(2) if platform.abilities.rounds_to_fp8 else [])
    return platform.in_each_mode(cells(_TINY, sizes)) + platform.in_turns([case for case in cases if case.valid])


def on_the_emulator() -> list[Case]:
    return Platform.emulated("lazy").in_turns(vary(one_each(_TINY, 1, 2), fast_path=["graphs"]))


def training_cases(world_sizes: Sequence[int], thorough: bool, platform: Platform) -> list[Case]:
    def each(size: int, *ways: str) -> list[Case]:
        return vary(one_each(_TINY, size, size), reuse_cache=[False], bucketing=["none"], training=ways)

    cases = vary(each(1, "plain"), dtype=["float32"]) if 1 in world_sizes else []
    for size in world_sizes[:2] if thorough else ():
        cases += vary(each(1, "plain"), workload=[FINETUNE]) if size == 1 else each(size, "ulysses", "zero3")
    return platform.in_turns(cases)


def _with_stored_references(world_size: int) -> list[Case]:
    return vary(one_each(_TINY, world_size, 1), workload=["chat", "long"]) + one_each(_GPTQ, world_size, 2)


def _thorough(world_size: int, platform: Platform, with_each_feature: bool) -> list[Case]:
    edged = _TINY if world_size > ODD_HEADS else _ODD
    cases = fast_paths(_TINY, world_size) + vary(one_each(edged, world_size), dtype=["float32"], workload=["edges"])
    cases += vary(one_each(_BARE, 1), dtype=["float32"]) if world_size == 1 else []
    if platform.on_gaudi:
        cases += vary(map(Case, _TINY), world_size=[world_size], fast_path=["graphs", "compile"])
        cases += vary(one_each(_TINY, world_size, 1), fused_ops=[False])
    if platform.abilities.rounds_to_fp8:
        cases += _in_fp8(world_size)
        cases += vary(
            map(Case, _TINY), world_size=[world_size], dtype=["float32"], trim_logits=[False], workload=[MEASURE]
        )
    for turn, feature in enumerate(FEATURES if platform.abilities.can_search else ()):
        featured = [replace(case, dtype="float32", **feature) for case in one_each(_TINY, world_size, turn)]
        cases += featured if with_each_feature else featured[turn % 2 :: 2]
    return cases


def _in_fp8(world_size: int) -> list[Case]:
    """A family keeps its method on every number of ranks, so that one reference serves."""
    return [
        Case(spec, "flash_causal", world_size=world_size, fp8=FP8_METHODS[index % len(FP8_METHODS)], flash_fp8=True)
        for index, spec in enumerate(_TINY)
    ]
