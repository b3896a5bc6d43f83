"""What runs when."""

from dataclasses import dataclass, replace

from gaudi_models.options import EMULATED
from gaudi_models.suite import feature_cases, matrix_cases, quantized_cases
from gaudi_models.suite.case import WORLD_SIZES, Case
from gaudi_models.suite.matrix import in_running_order, vary
from gaudi_models.suite.subjects import FULL, SEGMENTERS, SMALL, SMALL_GPTQ, SUBJECTS, TINY, Subject
from gaudi_models.suite.target import Target

EVAL_TASKS = ("piqa", "winogrande", "lambada_openai", "arc_easy")
EVAL_ROWS = 200
QUICK_EVAL_ROWS = 16
COST_WINDOWS, COST_ROWS = 16, 50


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
            cases += matrix_cases.real(subject, self.world_sizes or (1, 2), self.target)
        if self._wants("tiny"):
            cases += matrix_cases.tiny(self.world_sizes, self.nightly, self.target)
        if self._wants("small"):
            cases += matrix_cases.small(self.world_sizes, self._in_earnest, self.target)
        for subject in FULL if self._wants("full") else ():
            cases += matrix_cases.real(subject, self.world_sizes or WORLD_SIZES, self.target)
        cases += self.target.in_turns(self._quantized_and_long()) if self.target.native else []
        cases += self.target.in_turns(self._features()) if self.target.native else []
        if self._adds_the_emulator:
            cases += matrix_cases.on_the_emulator() + quantized_cases.on_the_emulator()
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
            quick = case.subject.tier == "small" and not self._in_earnest
            return QUICK_EVAL_ROWS if quick else recorded_rows(case.subject)

        return [EvalCase(case, rows(case)) for case in in_running_order(self.target.in_turns(cases))]

    def throughput_cases(self) -> list[Case]:
        subjects = list(self.models)
        if self._wants("small"):
            subjects += [SMALL["llama"], SMALL["qwen2_moe"]]
        if self.tiers == ("tiny",):
            subjects += SUBJECTS["tiny"]
        full = matrix_cases.as_served(FULL, self.world_sizes or WORLD_SIZES, self.target) if self._wants("full") else []
        return in_running_order(matrix_cases.as_served(subjects, self.world_sizes or (1,), self.target) + full)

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
        thorough, cases = self._in_earnest, []
        for tier in filter(self._wants, SEGMENTERS if thorough else ["tiny"]):
            compiles = self.target.on_gaudi or (thorough and tier == "tiny")
            cases += feature_cases.segmentation(tier, self.target, compiles)
        if self._adds_the_emulator:
            cases += feature_cases.segmentation("tiny", Target.emulated(), compiles=True)
        return in_running_order(cases) if self._wants_one_rank else []

    def segmentation_throughput_cases(self) -> list[Case]:
        if self.target.device == EMULATED or not self._wants_one_rank:
            return []
        tiers = ["tiny"] if self.tiers == ("tiny",) else filter(self._wants, ("small", "full"))
        return matrix_cases.as_served([SEGMENTERS[tier] for tier in tiers], [1], self.target)

    @property
    def _wants_one_rank(self) -> bool:
        return 1 in self.world_sizes or not self.world_sizes

    @property
    def _in_earnest(self) -> bool:
        """If not, the small tier gets only a taste."""
        return self.nightly or bool(self.tiers)

    @property
    def _adds_the_emulator(self) -> bool:
        narrowed = self.tiers or self.world_sizes or self.models or self.nightly
        return self.target.native and not (narrowed or self.target.on_gaudi)

    def _features(self) -> list[Case]:
        cases = [Case(subject, workload="beams") for subject in self.models if self._wants_one_rank]
        if self._wants("tiny"):
            for size in self.world_sizes or ((1, 2, 4) if self.nightly else (1, 2)):
                cases += feature_cases.generation(size, thorough=bool(self.world_sizes) or (self.nightly and size < 4))
            if self._wants_one_rank:
                cases += feature_cases.beams_in_each_cache_mode()
                cases += feature_cases.on_fast_paths() if self.target.on_gaudi else []
        if self._wants("small") and self._in_earnest and self._wants_one_rank:
            cases += vary([Case(SMALL["llama"], dtype="float32")], workload=["beams"])
        return cases

    def _quantized_and_long(self) -> list[Case]:
        thorough = self.nightly or bool(self.world_sizes)
        sizes = self.world_sizes or (WORLD_SIZES if self.nightly else (1,))
        cases = quantized_cases.real(self.models, self.world_sizes or (1,))
        if self._wants("tiny"):
            cases += quantized_cases.tiny(sizes, self.nightly) if thorough else quantized_cases.quick()
        if self._wants("small") and self._in_earnest:
            cases += quantized_cases.small(sizes)
        if self._wants("full"):
            cases += quantized_cases.real(FULL, self.world_sizes or WORLD_SIZES) + quantized_cases.full_long(sizes[0])
        return cases

    def _wants(self, tier: str) -> bool:
        return tier in (self.tiers or (() if self.models else ("tiny", "small")))


def recorded_rows(subject: Subject) -> int:
    return QUICK_EVAL_ROWS if subject.tier == "tiny" else EVAL_ROWS


def has_eval_case(subject: Subject) -> bool:
    return subject.tier in ("full", "custom") or any(each.case.subject == subject for each in Selection().eval_cases())


def check_cases(subject: Subject, ranks: int, chat: bool, target: Target = Target()) -> list[Case]:  # noqa: B008
    return _for_engine(matrix_cases.for_a_check(subject, ranks, chat, target), target)


def _for_engine(cases: list[Case], target: Target) -> list[Case]:
    """Another engine may lack what each case of a cover asks for, so it gets their plain forms too."""
    plain = [] if target.native else [case.plain() for case in cases]
    if target.engine.server and target.engine.server.dtype == "float16":  # which no cell of the matrix has
        plain = [replace(case, dtype="float16") for case in plain]
    return in_running_order(cases + plain)
