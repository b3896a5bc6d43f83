"""The cases of FP8, GPTQ, float16 and very long prompts. Most need a reference of their own, so they are few."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from gaudi_models.suite.case import AXES, Case
from gaudi_models.suite.matrix import cells, cover, one_each, vary
from gaudi_models.suite.subjects import FULL, SMALL, SMALL_GPTQ, TINY, TINY_GPTQ, Subject

_METHODS = [method for method in AXES["fp8"] if method]
_USUAL, _PER_CHANNEL = _METHODS[0], _METHODS[-1]
_DTYPES = list(AXES["dtype"])


def quick() -> list[Case]:
    """Each family in FP8 and in GPTQ, and each way of sharding them."""
    cases = _fp8_in_turns(1) + _gptq_in_turns(1) + [Case(TINY["mistral"], "flash_causal", workload="tiled")]
    cases += [
        Case(TINY["qwen2_moe"], world_size=2, fp8=_PER_CHANNEL, flash_fp8=True),
        Case(TINY["gemma"], world_size=4, fp8=_USUAL),
    ]
    return [*cases, Case(TINY_GPTQ["llama"], world_size=4), Case(TINY_GPTQ["qwen2_moe"], world_size=2)]


def on_the_emulator() -> list[Case]:
    gaudi2, gaudi3 = ({"hpu_mode": "lazy", "emulated_card": "gaudi2"}, {"hpu_mode": "eager", "emulated_card": "gaudi3"})
    placed = (
        (Case(TINY["llama"], "flash_causal", fast_path="graphs", fp8=_USUAL, flash_fp8=True), gaudi2),
        (Case(TINY["qwen2_moe"], "eager", False, "external", fp8=_PER_CHANNEL), gaudi3),
        (Case(TINY["qwen3_moe"], bucketing="none", fast_path="compile", fp8=_USUAL), gaudi3),
        (Case(TINY_GPTQ["llama"], fast_path="graphs"), gaudi2),
        (Case(TINY_GPTQ["qwen2"]), gaudi2),
    )
    return [replace(case, **place) for case, place in placed]  # type: ignore[arg-type]


def tiny(world_sizes: Sequence[int], nightly: bool) -> list[Case]:
    cases = [case for size in world_sizes for case in _fp8_in_turns(size) + _gptq_in_turns(size)]
    if not nightly:
        return cases
    first = world_sizes[0]
    cases += cover(vary(cells(TINY.values(), [first]), fp8=_METHODS, flash_fp8=[False, True]))
    cases += cover(vary(cells(TINY_GPTQ.values(), world_sizes), dtype=_DTYPES))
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
        *one_each(list(TINY.values()), first),
        Case(TINY["llama"], world_size=world_sizes[-1], fp8=_USUAL, flash_fp8=True),
        Case(TINY["llama"], "eager", world_size=first, fp8="unit_scale"),  # whose range a long context leaves first
    ]
    # A Gaudi warms up every bucket below a prompt's, so only Mistral, whose window makes that cheap, has buckets.
    tiled = [case if case.subject.family == "mistral" else replace(case, bucketing="none") for case in tiled]
    return cases + vary(tiled, workload=["tiled"]) + _32k(TINY["mistral"], first)


def small(world_sizes: Sequence[int]) -> list[Case]:
    """Real outliers."""
    first, last = world_sizes[0], world_sizes[min(1, len(world_sizes) - 1)]
    cases = [Case(SMALL["llama"], world_size=size, fp8=_USUAL, flash_fp8=True) for size in (first, last)]
    return [*cases, Case(SMALL_GPTQ, world_size=first, dtype="float16"), Case(SMALL_GPTQ, "eager", world_size=last)]


def real(subjects: Iterable[Subject], world_sizes: Sequence[int]) -> list[Case]:
    return vary(
        [Case(subject, "flash_causal", fp8=_USUAL, flash_fp8=True) for subject in subjects], world_size=world_sizes
    )


def full_long(world_size: int) -> list[Case]:
    return [case for subject in FULL if subject.family == "mistral" for case in _32k(subject, world_size)]


def _32k(subject: Subject, world_size: int) -> list[Case]:
    """In FP8, without flash attention and with it."""
    case = Case(
        subject, "eager", True, "none", world_size, fast_path="graphs", workload="32k", softmax="bf16", fp8=_USUAL
    )
    return [case, replace(case, attention="flash_causal", recompute=True)]


def _fp8_in_turns(world_size: int) -> list[Case]:
    turn = world_size.bit_length()
    return [
        replace(
            case,
            dtype="bfloat16",
            fp8=_METHODS[index % len(_METHODS)],
            flash_fp8=case.attention != "eager" and index % 2 == 1,
        )
        for index, case in enumerate(one_each(list(TINY.values()), world_size, turn), turn - 1)
    ]


def _gptq_in_turns(world_size: int) -> list[Case]:
    turn = world_size.bit_length()
    cases = one_each(list(TINY_GPTQ.values()), world_size, turn)
    return [replace(case, dtype=_DTYPES[index % len(_DTYPES)]) for index, case in enumerate(cases, turn)]
