"""What runs when."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from gaudi_models.suite.case import WORLD_SIZES, Case
from gaudi_models.suite.matrix import cells, cover, in_running_order, one_each, vary
from gaudi_models.suite.subjects import FULL, SMALL, SUBJECTS, TINY, Subject

EVAL_TASKS = ("piqa", "winogrande", "lambada_openai", "arc_easy")
EVAL_ROWS = 200
QUICK_EVAL_ROWS = 16
_FAST_PATHS = ("graphs", "decode_graphs", "compile")


@dataclass(frozen=True)
class EvalCase:
    case: Case
    rows: int

    @property
    def id(self) -> str:
        return f"{self.case.id}-rows{self.rows}"


@dataclass(frozen=True)
class Selection:
    """With nothing set, what plain `pytest` runs."""

    tiers: tuple[str, ...] = ()
    world_sizes: tuple[int, ...] = ()
    models: tuple[Subject, ...] = ()  # take the place of the tiers
    nightly: bool = False

    def output_cases(self) -> list[Case]:
        cases: list[Case] = []
        for subject in self.models:
            cases += _real_cover([subject], self.world_sizes or (1, 2))
        if self._wants("tiny"):
            cases += self._tiny()
        if self._wants("small"):
            cases += self._small()
        if self._wants("full"):
            cases += [case for subject in FULL for case in _real_cover([subject], self.world_sizes or WORLD_SIZES)]
        return in_running_order(cases)

    def eval_cases(self) -> list[EvalCase]:
        sizes = self.world_sizes or (1,)
        subjects = [*self.models, *(FULL if self._wants("full") else ())]
        cases = [EvalCase(Case(subject, world_size=size), EVAL_ROWS) for subject in subjects for size in sizes]
        if self._wants("small"):
            rows = EVAL_ROWS if self.nightly or self.tiers else QUICK_EVAL_ROWS
            cases.append(EvalCase(Case(SMALL["llama"], "eager", world_size=sizes[0], dtype="float32"), rows))
            cases.append(EvalCase(Case(SMALL["llama"], "flash_causal", world_size=sizes[0]), rows))
        if self._wants("tiny"):
            for family, size in (("gemma", sizes[0]), ("qwen2_moe", max(self.world_sizes, default=2))):
                cases.append(EvalCase(Case(TINY[family], world_size=size, dtype="float32"), QUICK_EVAL_ROWS))
        return sorted(cases, key=lambda each: each.case.world_size)

    def throughput_cases(self) -> list[Case]:
        subjects = [*self.models, *(FULL if self._wants("full") else ())]
        if self._wants("small"):
            subjects += [SMALL["llama"], SMALL["qwen2_moe"]]
        if self.tiers == ("tiny",):
            subjects += SUBJECTS["tiny"]
        sizes = self.world_sizes or (1,)
        return [Case(subject, world_size=size, fast_path="graphs") for size in sizes for subject in subjects]

    def _wants(self, tier: str) -> bool:
        return tier in (self.tiers or (() if self.models else ("tiny", "small")))

    def _tiny(self) -> list[Case]:
        subjects = SUBJECTS["tiny"]
        whole = self.world_sizes or (WORLD_SIZES if self.nightly else (1,))
        cases = cells(subjects, whole)
        for size in whole:
            cases += _fast_paths(subjects, size) + _chats(subjects, size)
            # A pairwise cover of the later axes on one rank; on more, each value once.
            later = vary(cells(subjects, [size]), workload=["long"], trim_logits=[True, False])
            cases += cover(later, strength=2 if size == 1 else 1)
        if not (self.world_sizes or self.nightly):
            cases += cover(cells(subjects, (2, 4)))
            cases += [Case(TINY["qwen2_moe"], world_size=2, fast_path="decode_graphs"), *_chats(subjects[:1], 2)]
        return cases

    def _small(self) -> list[Case]:
        subjects = SUBJECTS["small"]
        # The fault that this suite starts from: large scores, bf16, four ranks.
        large_scores = vary([Case(SMALL["qwen2_moe"], world_size=4)], attention=["eager", "flash"])
        if self.nightly or self.tiers:
            sizes = self.world_sizes or WORLD_SIZES
            cases = cover(cells(subjects, sizes)) + _chats(subjects, sizes[0])
            cases.append(Case(SMALL["llama"], world_size=sizes[0], fast_path="graphs"))
            return cases + (large_scores if 4 in sizes else [])
        if self.world_sizes:
            return [Case(subject, world_size=size) for size in self.world_sizes for subject in subjects]
        return [Case(SMALL["llama"], "flash_causal"), Case(SMALL["gemma"], "eager", False, "external", 1, "float32")]


def recorded_rows(subject: Subject) -> int:
    return QUICK_EVAL_ROWS if subject.tier == "tiny" else EVAL_ROWS


def has_eval_case(subject: Subject) -> bool:
    return subject.tier in ("full", "custom") or any(each.case.subject == subject for each in Selection().eval_cases())


def check_cases(subject: Subject, ranks: int, chat: bool) -> list[Case]:
    """`gaudi-models check`: each attention path in each dtype, each cache mode, graphs and several ranks."""
    cases = [*one_each([subject] * 6, 1), Case(subject, fast_path="decode_graphs")]
    return in_running_order([*cases, Case(subject, world_size=ranks), *(_chats([subject], 1) if chat else [])])


def _real_cover(subjects: Sequence[Subject], world_sizes: Sequence[int]) -> list[Case]:
    cases = cover(cells(subjects, world_sizes))
    for size in world_sizes:
        cases += _fast_paths(subjects, size) + _chats(subjects, size)
        cases += [Case(subject, "flash_causal", world_size=size, workload="long") for subject in subjects]
    return cases


def _fast_paths(subjects: Sequence[Subject], world_size: int) -> list[Case]:
    """Compiling is slow, so each world size has one case a family, and the sizes take turns."""
    turn = WORLD_SIZES.index(world_size)
    cases = one_each(subjects, world_size, turn)
    return [replace(case, fast_path=_FAST_PATHS[(index + 2 * turn) % 3]) for index, case in enumerate(cases)]


def _chats(subjects: Sequence[Subject], world_size: int) -> list[Case]:
    return [Case(subject, world_size=world_size, workload="chat") for subject in subjects]
