"""What runs when."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from gaudi_models.base.options import EMULATED
from gaudi_models.engines.protocol import NATIVE
from gaudi_models.suite.cases import families, lists, started
from gaudi_models.suite.cases.case import WORLD_SIZES, Case
from gaudi_models.suite.cases.matrix import in_running_order, vary
from gaudi_models.suite.cases.platform import Platform
from gaudi_models.suite.cases.timing import Size, usual_sizes
from gaudi_models.suite.cases.workloads import PROMPTS, eval_looks
from gaudi_models.suite.samples.specs import CORE, FULL, SEGMENTERS, SMALL, SMALL_GPTQ, SPECS, TINY, WIDE, ModelSpec

EVAL_ROWS = 200
QUICK_EVAL_ROWS = 16
COST_WINDOWS, COST_ROWS = 16, 50


@dataclass(frozen=True)
class Selection:
    """With nothing set, what plain `pytest` runs."""

    tiers: tuple[str, ...] = ()
    world_sizes: tuple[int, ...] = ()
    models: tuple[ModelSpec, ...] = ()  # take the place of the tiers
    nightly: bool = False
    platform: Platform = Platform()  # noqa: RUF009

    def cases(self, gate: str) -> list[Case]:
        """Returns the cases of a gate that judges language models."""
        by_gate = {
            "outputs": self.output_cases,
            "lm-eval": self.eval_cases,
            "throughput": self.throughput_cases,
            "cost": self.cost_cases,
            "training": self.training_cases,
        }
        return by_gate[gate]()

    def output_cases(self) -> list[Case]:
        if self.platform.engine.launch:
            sizes, thorough = self.world_sizes or (1,), self._in_earnest or bool(self.models)
            return in_running_order(started.output_cases(self._served, sizes, self.platform, thorough))
        cases: list[Case] = []
        for case in self._configured:
            cases += lists.each_workload(case, self.world_sizes or (1,), True, self.platform)
        for spec in self._in_the_matrix:
            cases += lists.real(spec, self.world_sizes or (1, 2), self.platform)
            cases += lists.own_prompts(spec, self.world_sizes or (1,), self.platform)
        if self._wants("tiny"):
            cases += lists.tiny(self.world_sizes, self.nightly, self.platform)
            cases += lists.edges(self.world_sizes, self.nightly, self.platform)
            cases += families.output_cases(self.world_sizes, self.nightly, self.platform)
        if self._wants("small"):
            cases += lists.small(self.world_sizes, self._in_earnest, self.nightly, self.platform)
        for spec in FULL if self._wants("full") else ():
            cases += lists.real(spec, self.world_sizes or WORLD_SIZES, self.platform)
        cases += self.platform.in_turns(self._quantized_and_long()) if self.platform.abilities.rounds_to_fp8 else []
        cases += self.platform.in_turns(self._features()) if self.platform.abilities.can_search else []
        if self._adds_the_emulator:
            cases += lists.on_the_emulator() + lists.quantized_on_the_emulator() + families.on_the_emulator()
            cases += Platform.emulated().in_turns(lists.on_fast_paths())
        return _for_engine(cases, self.platform)

    def eval_cases(self) -> list[Case]:
        sizes = self.world_sizes or (1,)
        if self.platform.engine.launch:
            cases = started.as_served([spec for spec in self._served if spec.tier != "tiny"], sizes, self.platform)
            return [replace(case, eval_rows=recorded_rows(case.spec, self.platform.eval_drop)) for case in cases]
        cases = vary([*self._configured, *map(Case, self._in_the_matrix)], world_size=sizes)
        if self._wants("full"):
            cases += vary(map(Case, FULL), world_size=self.world_sizes or (1, 4))
        if self._wants("small"):
            cases.append(Case(SMALL["llama"], "eager", world_size=sizes[0], dtype="float32"))
            cases.append(Case(SMALL["llama"], "flash_causal", world_size=sizes[0]))
        if self._wants("tiny"):
            for family, size in (("gemma", sizes[0]), ("qwen2_moe", max(self.world_sizes, default=2))):
                cases.append(Case(TINY[family], world_size=size, dtype="float32"))

        drop, cases = self.platform.eval_drop, self.platform.in_turns(cases)
        if self._adds_the_emulator:  # Only where shapes are compiled is scoring padded to buckets.
            cases += Platform.emulated().in_turns([Case(TINY["gemma"], dtype="float32")])

        def rows(case: Case) -> int:
            quick = case.spec.tier == "small" and not (self._in_earnest or drop)
            return QUICK_EVAL_ROWS if quick else recorded_rows(case.spec, drop)

        return [replace(case, eval_rows=rows(case)) for case in _for_engine(cases, self.platform)]

    def throughput_cases(self) -> list[Case]:
        sizes: Sequence[Size | None] = self.platform.timing.sizes
        if client := self.platform.engine.client:
            cases = self._configured or started.as_served(self._served, self.world_sizes or (1,), self.platform)
            return in_running_order(vary(cases, size=sizes) if sizes else vary(cases, concurrency=client.concurrency))
        specs = list(self._in_the_matrix)
        if self._wants("small"):
            specs += [SMALL["llama"], SMALL["qwen2_moe"]]
        if self.tiers == ("tiny",):
            specs += SPECS["tiny"]
        full = lists.as_served(FULL, self.world_sizes or WORLD_SIZES, self.platform) if self._wants("full") else []
        configured = self.platform.in_each_mode(vary(self._configured, world_size=self.world_sizes or (1,)))
        served = lists.as_served(specs, self.world_sizes or (1,), self.platform)
        # The emulator's counts do not depend on the size.
        sizes = sizes or [None, *(() if self.platform.device == EMULATED else usual_sizes(self.platform.device))]
        return in_running_order(vary(_for_engine(configured + served + full, self.platform), size=sizes))

    def cost_cases(self) -> list[Case]:
        size = (self.world_sizes or (1,))[0]
        specs = [
            *self.models,
            *([SMALL["llama"]] if self._wants("small") else []),
            *(FULL if self._wants("full") else []),
        ]
        cases = [Case(spec, world_size=size, fp8="maxabs_hw", flash_fp8=True) for spec in specs]
        flagged = {case.spec: replace(case, world_size=size) for case in self._configured if case.fp8}
        cases = [flagged.get(case.spec, case) for case in cases]
        if self._wants("small"):
            cases.append(Case(SMALL_GPTQ, world_size=size))
        return self.platform.in_turns(cases)

    def training_cases(self) -> list[Case]:
        thorough, platform = self.nightly or bool(self.world_sizes), self.platform
        sizes = self.world_sizes or ((1, 2, 4) if thorough else (1, 2))
        cases = lists.training(self.models, self.world_sizes or (1,), platform, False) if self.models else []
        if self._wants("tiny"):
            cases += lists.training([TINY[family] for family in CORE], sizes, platform, thorough)
            cases += families.training_cases(sizes, thorough, platform)
        if self._adds_the_emulator:
            cases += lists.training([TINY["llama"], TINY["qwen3_moe"]], [1], Platform.emulated(), False)
        return in_running_order(cases)

    def segmentation_cases(self) -> list[Case]:
        thorough, cases = self._in_earnest, []
        for tier in filter(self._wants, SEGMENTERS if thorough else ["tiny"]):
            compiles = self.platform.on_gaudi or (thorough and tier == "tiny")
            cases += lists.segmentation(tier, self.platform, compiles)
        if self._adds_the_emulator:
            cases += lists.segmentation("tiny", Platform.emulated(), compiles=True)
        return in_running_order(cases) if self._wants_one_rank else []

    def segmentation_throughput_cases(self) -> list[Case]:
        if self.platform.device == EMULATED or not self._wants_one_rank:
            return []
        tiers = ["tiny"] if self.tiers == ("tiny",) else filter(self._wants, ("small", "full"))
        return lists.as_served([SEGMENTERS[tier] for tier in tiers], [1], self.platform)

    @property
    def _served(self) -> list[ModelSpec]:
        """Returns the checkpoints that a server is started on."""
        by_tier = {"tiny": WIDE.values(), "small": [SMALL["llama"]], "full": FULL}
        return [*self.models, *(spec for tier, specs in by_tier.items() if self._wants(tier) for spec in specs)]

    @property
    def _configured(self) -> list[Case]:
        return [case for spec in self.models if (case := lists.as_configured(spec, self.platform))]

    @property
    def _in_the_matrix(self) -> list[ModelSpec]:
        return [spec for spec in self.models if not lists.as_configured(spec, self.platform)]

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
        return not (narrowed or self.platform.on_gaudi or self.platform.engine.name != NATIVE)

    def _features(self) -> list[Case]:
        cases = [Case(spec, workload="beams") for spec in self._in_the_matrix if self._wants_one_rank]
        if self._wants("tiny"):
            for size in self.world_sizes or ((1, 2, 4) if self.nightly else (1, 2)):
                cases += lists.generation(size, thorough=bool(self.world_sizes))
            cases += lists.generation(1, thorough=True) if self.nightly and not self.world_sizes else []
            if self._wants_one_rank:
                cases += lists.beams_in_each_cache_mode() + lists.with_no_kv_cache()
                cases += lists.features_at_the_edges(quantized=False)
                cases += lists.on_fast_paths() if self.platform.on_gaudi else []
        if self._wants("small") and self._in_earnest and self._wants_one_rank:
            cases += vary([Case(SMALL["llama"], dtype="float32")], workload=["beams"])
        return cases

    def _quantized_and_long(self) -> list[Case]:
        thorough = self.nightly or bool(self.world_sizes)
        sizes = self.world_sizes or (WORLD_SIZES if self.nightly else (1,))
        cases = lists.quantized_real(self._in_the_matrix, self.world_sizes or (1,))
        if self._wants("tiny"):
            cases += lists.quantized_tiny(self.world_sizes, self.nightly) if thorough else lists.quantized_quick()
            cases += lists.features_at_the_edges(quantized=True) if self._wants_one_rank else []
        if self._wants("small") and self._in_earnest:
            cases += lists.quantized_small(sizes)
        if self._wants("full"):
            cases += lists.quantized_real(FULL, self.world_sizes or WORLD_SIZES) + lists.full_long(sizes[0])
        return cases

    def _wants(self, tier: str) -> bool:
        return tier in (self.tiers or (() if self.models else ("tiny", "small")))


def recorded_rows(spec: ModelSpec, drop: float = 0.0) -> int:
    """Scores on random weights mean nothing, so a tiny checkpoint's drop is never sought."""
    if spec.card:
        return spec.card.rows
    return QUICK_EVAL_ROWS if spec.tier == "tiny" else eval_looks(drop)[-1] if drop else EVAL_ROWS


def has_eval_case(spec: ModelSpec) -> bool:
    return spec.tier in ("full", "custom") or any(each.spec == spec for each in Selection().eval_cases())


def check_cases(
    spec: ModelSpec,
    ranks: int,
    chat: bool,
    platform: Platform = Platform(),  # noqa: B008
    world_sizes: Sequence[int] = (),
) -> list[Case]:
    """One case is sharded over `ranks`, unless `world_sizes` says where they all run."""
    if platform.engine.launch:
        return in_running_order(started.for_a_check(spec, world_sizes or (ranks,), chat, platform))
    if configured := lists.as_configured(spec, platform):
        cases = lists.each_workload(configured, (1,), chat, platform)
        cases += platform.in_turns([replace(configured, world_size=ranks)]) if ranks > 1 else []
    else:
        cases = lists.for_a_check(spec, ranks, chat, platform) + lists.own_prompts(spec, (1,), platform)
    return _for_engine(vary(cases, world_size=world_sizes) if world_sizes else cases, platform)


def _for_engine(cases: list[Case], platform: Platform) -> list[Case]:
    """The matrix's axes are our own engine's options. Another may lack them, so it gets each case's plain form too."""
    if platform.engine.name != NATIVE and not platform.engine.server:
        plain = [case.plain() for case in cases]
        # Some architectures have no flash attention, and their chats and prompts must still be judged.
        eager = vary(
            (case for case in plain if case.workload in ("chat", "edges", PROMPTS)),
            attention=["eager"],
            dtype=["float32"],
        )
        cases = cases + plain + eager
    return in_running_order(cases)


@dataclass(frozen=True)
class CostLimits:
    """A ceiling, whatever is stored. docs/results.md has the figures that the defaults rest on."""

    kl: float = 1.0
    perplexity_increase: float = 100.0  # in percent
