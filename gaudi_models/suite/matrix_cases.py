"""The cases that each tier takes from the matrix, with its fast paths, chats and long prompts."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from gaudi_models.options import EMULATED_CARDS, HPU_MODES
from gaudi_models.suite.case import AXES, WORLD_SIZES, Case
from gaudi_models.suite.matrix import cells, cover, one_each, vary
from gaudi_models.suite.subjects import SMALL, SUBJECTS, TINY, Subject
from gaudi_models.suite.target import Target

_FAST_PATHS = ("graphs", "decode_graphs", "compile")
_COMPILED_ON_A_CPU = {
    1: ("llama", "qwen2_moe", "gemma", "gemma2"),
    2: ("mistral", "qwen3_moe"),
    4: ("qwen2",),
    8: ("qwen2_moe",),
}


def tiny(world_sizes: Sequence[int], nightly: bool, target: Target) -> list[Case]:
    """`world_sizes` are those that the user asked for, if any."""
    subjects = SUBJECTS["tiny"]
    whole = world_sizes or (WORLD_SIZES if nightly else (1,))
    cases = _cells(subjects, whole, target)
    for size in whole:
        # A pairwise cover of the later axes on one rank; on more, each value once.
        layer, strength = _cells(subjects, [size], target), 2 if size == 1 else 1
        compiled = subjects if world_sizes else _worth_compiling(size, nightly, target)
        cases += target.in_turns([case for case in _fast_paths(subjects, size) if case.subject in compiled])
        cases += target.in_turns(_chats(subjects, size))
        cases += cover(vary(layer, workload=["long"], trim_logits=[True, False]), strength)
        if target.on_gaudi:
            cases += cover(_kernel_choices(layer), strength)
            cases += cover(vary(layer, fast_path=["graphs", "decode_graphs"]), strength)
            cases += cover(vary(layer, fast_path=["compile"]), strength=1)
        elif size == 1:
            cases += target.in_turns([Case(subjects[0], "eager", softmax="bf16")])
    if not (world_sizes or nightly):
        cases += cover(_cells(subjects, (2, 4), target))
        graphs = Case(TINY["qwen2_moe"], world_size=2, fast_path="decode_graphs")
        cases += target.in_turns([graphs, *_chats(subjects[:1], 2)])
    return cases


def small(world_sizes: Sequence[int], thorough: bool, target: Target) -> list[Case]:
    subjects = SUBJECTS["small"]
    if thorough:
        sizes = world_sizes or WORLD_SIZES
        # The fault that this suite starts from: large scores, bf16, four ranks.
        large_scores = vary([Case(SMALL["qwen2_moe"], world_size=4)], attention=["eager", "flash"])
        cases = target.in_turns(_chats(subjects, sizes[0]) + (large_scores if 4 in sizes else []))
        return cases + cover(_cells(subjects, sizes, target)) + as_served([SMALL["llama"]], sizes[:1], target)
    if world_sizes:
        return target.in_turns(vary(map(Case, subjects), world_size=world_sizes))
    return target.in_turns(
        [Case(SMALL["llama"], "flash_causal"), Case(SMALL["gemma"], "eager", False, "external", 1, "float32")]
    )


def real(subject: Subject, world_sizes: Sequence[int], target: Target) -> list[Case]:
    cases = cover(_cells([subject], world_sizes, target))
    for size in world_sizes:
        long = Case(subject, "flash_causal", world_size=size, workload="long")
        cases += target.in_turns([*_fast_paths([subject], size), *_chats([subject], size), long])
    return cases + (as_served([subject], world_sizes, target) if target.on_gaudi else [])


def as_served(subjects: Iterable[Subject], world_sizes: Sequence[int], target: Target) -> list[Case]:
    """The fast path of each mode."""
    paths = ["graphs", "compile"] if target.on_gaudi else ["graphs"]
    return target.in_each_mode(vary(map(Case, subjects), world_size=world_sizes, fast_path=paths))


def for_a_check(subject: Subject, ranks: int, chat: bool, target: Target) -> list[Case]:
    """Each attention path in each dtype, each cache mode, graphs and several ranks."""
    fast_paths = ["decode_graphs", "compile"] if target.on_gaudi else ["decode_graphs"]
    cases = [*one_each([subject] * 6, 1), *vary([Case(subject)], fast_path=fast_paths), Case(subject, world_size=ranks)]
    return target.in_turns(cases + (_chats([subject], 1) if chat else []))


def on_the_emulator() -> list[Case]:
    """What gates a change on a host with no card: every pair of values on one rank, every value on four."""

    def on_emulator(world_size: int) -> list[Case]:
        return vary(cells(SUBJECTS["tiny"], [world_size]), hpu_mode=HPU_MODES, emulated_card=list(EMULATED_CARDS))

    cases = cover(vary(on_emulator(1), fast_path=["", "graphs", "decode_graphs"]))
    cases += cover(_kernel_choices(on_emulator(1)), strength=1)
    cases += cover(vary(on_emulator(4), fast_path=["", "graphs"]), strength=1)
    lazy, eager = (Target.emulated(mode) for mode in HPU_MODES)
    cases += lazy.in_turns([Case(TINY["gemma"], fast_path="graphs", workload="chat")])
    return cases + eager.in_turns([Case(TINY["qwen2_moe"], "flash_causal", fast_path="compile")])


def _cells(subjects: Iterable[Subject], world_sizes: Sequence[int], target: Target) -> list[Case]:
    return target.in_each_mode(cells(subjects, world_sizes))


def _worth_compiling(world_size: int, nightly: bool, target: Target) -> Sequence[Subject]:
    """On a CPU each rank compiles C++ for itself, so the families take turns. Only a card runs them all."""
    if (nightly and world_size == 1) or (target.device != "cpu" and world_size < 8):
        return SUBJECTS["tiny"]
    return [TINY[family] for family in _COMPILED_ON_A_CPU[world_size]]


def _kernel_choices(cases: Iterable[Case]) -> list[Case]:
    return vary(cases, softmax=list(AXES["softmax"]), recompute=[False, True], fused_ops=[True, False])


def _fast_paths(subjects: Sequence[Subject], world_size: int) -> list[Case]:
    """Compiling is slow, so each world size has one case a family, and the sizes take turns."""
    turn = WORLD_SIZES.index(world_size)
    cases = one_each(subjects, world_size, turn)
    return [replace(case, fast_path=_FAST_PATHS[(index + 2 * turn) % 3]) for index, case in enumerate(cases)]


def _chats(subjects: Sequence[Subject], world_size: int) -> list[Case]:
    return [Case(subject, world_size=world_size, workload="chat") for subject in subjects]
