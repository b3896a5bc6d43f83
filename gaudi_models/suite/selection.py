"""What runs when."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from gaudi_models.options import EMULATED, EMULATED_CARDS, HPU_MODES
from gaudi_models.suite import feature_cases, quantized_cases
from gaudi_models.suite.case import AXES, WORLD_SIZES, Case
from gaudi_models.suite.matrix import cells, cover, in_running_order, one_each, vary
from gaudi_models.suite.subjects import FULL, SEGMENTERS, SMALL, SMALL_GPTQ, SUBJECTS, TINY, Subject
from gaudi_models.suite.target import Target

EVAL_TASKS = ("piqa", "winogrande", "lambada_openai", "arc_easy")
EVAL_ROWS = 200
QUICK_EVAL_ROWS = 16
COST_WINDOWS, COST_ROWS = 16, 50
_FAST_PATHS = ("graphs", "decode_graphs", "compile")
_COMPILED_ON_A_CPU = {
    1: ("llama", "qwen2_moe", "gemma", "gemma2"),
    2: ("mistral", "qwen3_moe"),
    4: ("qwen2",),
    8: ("qwen2_moe",),
}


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
    target: Target = Target()  # noqa: RUF009

    def output_cases(self) -> list[Case]:
        cases: list[Case] = []
        for subject in self.models:
            cases += self._real_cover(subject, self.world_sizes or (1, 2))
        if self._wants("tiny"):
            cases += self._tiny()
        if self._wants("small"):
            cases += self._small()
        if self._wants("full"):
            cases += [case for subject in FULL for case in self._real_cover(subject, self.world_sizes or WORLD_SIZES)]
        cases += self.target.in_turns(self._quantized_and_long()) if self.target.native else []
        cases += self.target.in_turns(self._features()) if self.target.native else []
        if self._adds_the_emulator:
            cases += _emulator_cover() + quantized_cases.on_the_emulator()
            cases += Target.emulated().in_turns(feature_cases.on_fast_paths())
        return _for_engine(cases, self.target)

    def eval_cases(self) -> list[EvalCase]:
        sizes = self.world_sizes or (1,)
        cases = vary(map(Case, self.models), world_size=sizes)
        if self._wants("full"):
            cases += vary(map(Case, FULL), world_size=self.world_sizes or (1, 4))
        if self._wants("small"):
            cases.append(Case(SMALL["llama"], "eager", world_size=sizes[0], dtype="float32"))
            cases.append(Case(SMALL["llama"], "flash_causal", world_size=sizes[0]))
        if self._wants("tiny"):
            for family, size in (("gemma", sizes[0]), ("qwen2_moe", max(self.world_sizes, default=2))):
                cases.append(Case(TINY[family], world_size=size, dtype="float32"))

        def rows(case: Case) -> int:
            quick = case.subject.tier == "small" and not (self.nightly or self.tiers)
            return QUICK_EVAL_ROWS if quick else recorded_rows(case.subject)

        return [EvalCase(case, rows(case)) for case in in_running_order(self.target.in_turns(cases))]

    def throughput_cases(self) -> list[Case]:
        subjects = list(self.models)
        if self._wants("small"):
            subjects += [SMALL["llama"], SMALL["qwen2_moe"]]
        if self.tiers == ("tiny",):
            subjects += SUBJECTS["tiny"]
        full = self._as_served(FULL, self.world_sizes or WORLD_SIZES) if self._wants("full") else []
        return in_running_order(self._as_served(subjects, self.world_sizes or (1,)) + full)

    def cost_cases(self) -> list[Case]:
        size = (self.world_sizes or (1,))[0]
        subjects = [
            *self.models,
            *([SMALL["llama"]] if self._wants("small") else []),
            *(FULL if self._wants("full") else []),
        ]
        cases = [Case(subject, world_size=size, fp8="maxabs_hw", flash_fp8=True) for subject in subjects]
        return self.target.in_turns(cases + [Case(SMALL_GPTQ, world_size=size)] * self._wants("small"))

    def training_cases(self) -> list[Case]:
        thorough, target = self.nightly or bool(self.world_sizes), self.target
        sizes = self.world_sizes or ((1, 2, 4) if thorough else (1, 2))
        cases = feature_cases.training(self.models, self.world_sizes or (1,), target, False) if self.models else []
        if self._wants("tiny"):
            cases += feature_cases.training(SUBJECTS["tiny"], sizes, target, thorough)
        if self._adds_the_emulator:
            cases += feature_cases.training([TINY["llama"], TINY["qwen3_moe"]], [1], Target.emulated(), False)
        return in_running_order(cases)

    def segmentation_cases(self) -> list[Case]:
        thorough, cases = self.nightly or bool(self.tiers), []
        for tier in filter(self._wants, SEGMENTERS if thorough else ["tiny"]):
            compiles = self.target.on_gaudi or (thorough and tier == "tiny")
            cases += feature_cases.segmentation(tier, self.target, compiles)
        if self._adds_the_emulator:
            cases += feature_cases.segmentation("tiny", Target.emulated(), compiles=True)
        return in_running_order(cases) if 1 in (self.world_sizes or [1]) else []

    def segmentation_throughput_cases(self) -> list[Case]:
        if self.target.device == EMULATED or 1 not in (self.world_sizes or [1]):
            return []
        tiers = ["tiny"] if self.tiers == ("tiny",) else filter(self._wants, ("small", "full"))
        return self._as_served([SEGMENTERS[tier] for tier in tiers], [1])

    @property
    def _adds_the_emulator(self) -> bool:
        narrowed = self.tiers or self.world_sizes or self.models or self.nightly
        return self.target.native and not (narrowed or self.target.on_gaudi)

    def _features(self) -> list[Case]:
        cases = [Case(subject, workload="beams") for subject in self.models if 1 in (self.world_sizes or [1])]
        if self._wants("tiny"):
            for size in self.world_sizes or ((1, 2, 4) if self.nightly else (1, 2)):
                cases += feature_cases.generation(size, thorough=bool(self.world_sizes) or (self.nightly and size < 4))
            if 1 in (self.world_sizes or [1]):
                cases += feature_cases.beams_in_each_cache_mode()
                cases += feature_cases.on_fast_paths() if self.target.on_gaudi else []
        if self._wants("small") and (self.nightly or self.tiers) and 1 in (self.world_sizes or [1]):
            cases += vary([Case(SMALL["llama"], dtype="float32")], workload=["beams"])
        return cases

    def _quantized_and_long(self) -> list[Case]:
        thorough = self.nightly or bool(self.world_sizes)
        sizes = self.world_sizes or (WORLD_SIZES if self.nightly else (1,))
        cases = quantized_cases.real(self.models, self.world_sizes or (1,))
        if self._wants("tiny"):
            cases += quantized_cases.tiny(sizes, self.nightly) if thorough else quantized_cases.quick()
        if self._wants("small") and (self.nightly or self.tiers):
            cases += quantized_cases.small(sizes)
        if self._wants("full"):
            cases += quantized_cases.real(FULL, self.world_sizes or WORLD_SIZES) + quantized_cases.full_long(sizes[0])
        return cases

    def _wants(self, tier: str) -> bool:
        return tier in (self.tiers or (() if self.models else ("tiny", "small")))

    def _cells(self, subjects: Iterable[Subject], world_sizes: Sequence[int]) -> list[Case]:
        return self.target.in_each_mode(cells(subjects, world_sizes))

    def _as_served(self, subjects: Iterable[Subject], world_sizes: Sequence[int]) -> list[Case]:
        """The fast path of each mode."""
        paths = ["graphs", "compile"] if self.target.on_gaudi else ["graphs"]
        return self.target.in_each_mode(vary(map(Case, subjects), world_size=world_sizes, fast_path=paths))

    def _tiny(self) -> list[Case]:
        subjects, target = SUBJECTS["tiny"], self.target
        whole = self.world_sizes or (WORLD_SIZES if self.nightly else (1,))
        cases = self._cells(subjects, whole)
        for size in whole:
            # A pairwise cover of the later axes on one rank; on more, each value once.
            layer, strength = self._cells(subjects, [size]), 2 if size == 1 else 1
            compiled = self._worth_compiling(size)
            cases += target.in_turns([case for case in _fast_paths(subjects, size) if case.subject in compiled])
            cases += target.in_turns(_chats(subjects, size))
            cases += cover(vary(layer, workload=["long"], trim_logits=[True, False]), strength)
            if target.on_gaudi:
                cases += cover(_kernel_choices(layer), strength)
                cases += cover(vary(layer, fast_path=["graphs", "decode_graphs"]), strength)
                cases += cover(vary(layer, fast_path=["compile"]), strength=1)
            elif size == 1:
                cases += target.in_turns([Case(subjects[0], "eager", softmax="bf16")])
        if not (self.world_sizes or self.nightly):
            cases += cover(self._cells(subjects, (2, 4)))
            graphs = Case(TINY["qwen2_moe"], world_size=2, fast_path="decode_graphs")
            cases += target.in_turns([graphs, *_chats(subjects[:1], 2)])
        return cases

    def _worth_compiling(self, world_size: int) -> Sequence[Subject]:
        """On a CPU each rank compiles C++ for itself, so the families take turns. Only a card runs them all."""
        subjects = SUBJECTS["tiny"]
        if self.world_sizes or (self.nightly and world_size == 1) or (self.target.device != "cpu" and world_size < 8):
            return subjects
        return [TINY[family] for family in _COMPILED_ON_A_CPU[world_size]]

    def _small(self) -> list[Case]:
        subjects, target = SUBJECTS["small"], self.target
        if self.nightly or self.tiers:
            sizes = self.world_sizes or WORLD_SIZES
            # The fault that this suite starts from: large scores, bf16, four ranks.
            large_scores = vary([Case(SMALL["qwen2_moe"], world_size=4)], attention=["eager", "flash"])
            cases = target.in_turns(_chats(subjects, sizes[0]) + (large_scores if 4 in sizes else []))
            return cases + cover(self._cells(subjects, sizes)) + self._as_served([SMALL["llama"]], sizes[:1])
        if self.world_sizes:
            return target.in_turns(vary(map(Case, subjects), world_size=self.world_sizes))
        return target.in_turns(
            [Case(SMALL["llama"], "flash_causal"), Case(SMALL["gemma"], "eager", False, "external", 1, "float32")]
        )

    def _real_cover(self, subject: Subject, world_sizes: Sequence[int]) -> list[Case]:
        cases = cover(self._cells([subject], world_sizes))
        for size in world_sizes:
            long = Case(subject, "flash_causal", world_size=size, workload="long")
            cases += self.target.in_turns([*_fast_paths([subject], size), *_chats([subject], size), long])
        return cases + (self._as_served([subject], world_sizes) if self.target.on_gaudi else [])


def recorded_rows(subject: Subject) -> int:
    return QUICK_EVAL_ROWS if subject.tier == "tiny" else EVAL_ROWS


def has_eval_case(subject: Subject) -> bool:
    return subject.tier in ("full", "custom") or any(each.case.subject == subject for each in Selection().eval_cases())


def check_cases(subject: Subject, ranks: int, chat: bool, target: Target = Target()) -> list[Case]:  # noqa: B008
    """`gaudi-models check`: each attention path in each dtype, each cache mode, graphs and several ranks."""
    fast_paths = ["decode_graphs", "compile"] if target.on_gaudi else ["decode_graphs"]
    cases = [*one_each([subject] * 6, 1), *vary([Case(subject)], fast_path=fast_paths), Case(subject, world_size=ranks)]
    return _for_engine(target.in_turns(cases + (_chats([subject], 1) if chat else [])), target)


def _for_engine(cases: list[Case], target: Target) -> list[Case]:
    """Another engine may lack what each case of a cover asks for, so it gets their plain forms too."""
    plain = [] if target.native else [case.plain() for case in cases]
    if target.engine.server and target.engine.server.dtype == "float16":  # which no cell of the matrix has
        plain = [replace(case, dtype="float16") for case in plain]
    return in_running_order(cases + plain)


def _emulator_cover() -> list[Case]:
    """What gates a change on a host with no card: every pair of values on one rank, every value on four."""

    def on_emulator(world_size: int) -> list[Case]:
        return vary(cells(SUBJECTS["tiny"], [world_size]), hpu_mode=HPU_MODES, emulated_card=list(EMULATED_CARDS))

    cases = cover(vary(on_emulator(1), fast_path=["", "graphs", "decode_graphs"]))
    cases += cover(_kernel_choices(on_emulator(1)), strength=1)
    cases += cover(vary(on_emulator(4), fast_path=["", "graphs"]), strength=1)
    lazy, eager = (Target.emulated(mode) for mode in HPU_MODES)
    cases += lazy.in_turns([Case(TINY["gemma"], fast_path="graphs", workload="chat")])
    return cases + eager.in_turns([Case(TINY["qwen2_moe"], "flash_causal", fast_path="compile")])


def _kernel_choices(cases: Iterable[Case]) -> list[Case]:
    return vary(cases, softmax=list(AXES["softmax"]), recompute=[False, True], fused_ops=[True, False])


def _fast_paths(subjects: Sequence[Subject], world_size: int) -> list[Case]:
    """Compiling is slow, so each world size has one case a family, and the sizes take turns."""
    turn = WORLD_SIZES.index(world_size)
    cases = one_each(subjects, world_size, turn)
    return [replace(case, fast_path=_FAST_PATHS[(index + 2 * turn) % 3]) for index, case in enumerate(cases)]


def _chats(subjects: Sequence[Subject], world_size: int) -> list[Case]:
    return [Case(subject, world_size=world_size, workload="chat") for subject in subjects]
