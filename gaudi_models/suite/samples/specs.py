"""The checkpoints under test, in three tiers, and any that the user brings."""

import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from gaudi_models.engines.measures import EVAL_TASKS
from gaudi_models.errors import CheckpointError
from gaudi_models.inputs.checkpoint import Checkpoint
from gaudi_models.inputs.eval_card import EvalCard
from gaudi_models.inputs.prompt_file import PromptFile
from gaudi_models.runtime.models import FAMILIES
from gaudi_models.runtime.models.checkpoint import DecoderCheckpoint
from gaudi_models.runtime.segmentation import DEFAULT_MODEL
from gaudi_models.suite.samples import built
from gaudi_models.suite.samples.odd import odd_settings

TIERS = ("tiny", "small", "full")
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_CLIPSEG = "clipseg"


@dataclass(frozen=True)
class ModelSpec:
    family: str
    tier: str  # one of TIERS, or "custom"
    source: str = ""  # a hub name or a folder; empty for those that the suite builds
    label: str = ""
    trusts_code: bool = False  # whether the checkpoint's own Python code may run
    tasks: tuple[str, ...] = EVAL_TASKS  # of lm-eval
    prompts: PromptFile | None = None  # the user's own
    run_flags: tuple[str, ...] = ()  # those of `generate` with which the user runs it
    shots: int | None = None  # examples before each question of lm-eval; None: as many as the task has
    card: EvalCard | None = None  # If set, its scores take the place of the reference's answers.

    @property
    def name(self) -> str:
        return f"{self.family}-{self.tier}" + (f"_{self.label}" if self.label else "")

    @property
    def is_gptq(self) -> bool:
        """Of those that the suite builds."""
        return self.label == "gptq" and not self.source

    @property
    def is_odd(self) -> bool:
        return self.label == "odd" and not self.source

    @property
    def is_unstored(self) -> bool:
        """The references of a family's odd, bare and wide checkpoints are computed in each run."""
        return self.label in ("odd", "bare", "wide") and not self.source

    @property
    def is_opt_in(self) -> bool:
        """DeepSeek-V3's files and decoded weights take terabytes, so its baselines are recorded only by name."""
        return (self.tier, self.label) == ("full", "671b")

    @property
    def takes_a_prefix(self) -> bool:
        """PEFT's prefix is keys and values, which a latent cache does not hold."""
        return not self.family.startswith("deepseek")

    @property
    def segments(self) -> bool:
        """Whether it is CLIPSeg, and no decoder."""
        return self.family == _CLIPSEG

    @property
    def provenance(self) -> str:
        if self.is_gptq:
            return f"{'seeded random weights' if self.tier == 'tiny' else SMALL_MODEL}, rounded into GPTQ's format"
        if self.tier == "tiny" or (self.segments and not self.source):
            return "seeded random weights"
        if not self.source:
            return f"derived from {SMALL_MODEL}"
        return Path(self.source).name if Path(self.source).exists() else self.source

    def files(self, weights: bool = True) -> Checkpoint:
        """Returns the checkpoint as the suite sees it, whatever its family."""
        if self.source:
            return Checkpoint.find(self.source, weights=weights, code=self.trusts_code)
        if not self.segments:
            return Checkpoint(self.checkpoint().folder)
        from gaudi_models.suite.samples.clipseg import build_clipseg

        return Checkpoint(built(self.name, partial(build_clipseg, self.tier)))

    def checkpoint(self, weights: bool = True) -> DecoderCheckpoint:
        """Returns the checkpoint as our own models read it. It is fetched or built on first use."""
        if self.segments:
            raise CheckpointError(f"{self.name} is CLIPSeg, which writes no text")
        if self.source:
            return DecoderCheckpoint.find(self.source, weights=weights)
        if self.is_gptq:
            from gaudi_models.suite.samples.gptq import SMALL_PACKING, build_gptq, build_tiny_gptq

            if self.tier == "tiny":
                return DecoderCheckpoint(built(self.name, partial(build_tiny_gptq, self.family)))
            return DecoderCheckpoint(
                built(self.name, lambda to: build_gptq(UNQUANTIZED[self].checkpoint(), to, SMALL_PACKING))
            )
        if self.tier == "tiny":
            from gaudi_models.suite.samples.tiny import build_bare, build_tiny, wide_settings

            if self.label == "bare":
                return DecoderCheckpoint(built(self.name, partial(build_bare, self.family)))
            settings_of = {"odd": odd_settings, "wide": wide_settings}.get(self.label)
            settings = settings_of(self.family) if settings_of else {}
            return DecoderCheckpoint(built(self.name, partial(build_tiny, self.family, **settings)))
        from gaudi_models.suite.samples.derived import build_derived

        return DecoderCheckpoint(
            built(self.name, lambda to: build_derived(self.family, DecoderCheckpoint.find(SMALL_MODEL), to))
        )


def custom_spec(name_or_path: str, trusts_code: bool = False) -> ModelSpec:
    # A hyphen parts the words of a case id.
    family = re.sub(r"\W+", "_", Checkpoint.find(name_or_path, weights=False, code=trusts_code).family)
    return ModelSpec(family, "custom", name_or_path, usual_label(name_or_path), trusts_code)


def usual_label(name_or_path: str) -> str:
    path = Path(name_or_path).expanduser()
    return re.sub(r"\W+", "_", (path.resolve() if path.is_dir() else path).name).strip("_").lower()


def is_built(provenance: str) -> bool:
    """Whether this is the provenance of a checkpoint that the suite builds."""
    return provenance in {spec.provenance for spec in NAMED.values() if not spec.source}


def is_custom(name: str) -> bool:
    """Whether a case id, or a baseline's name, starts with a checkpoint that the user brought."""
    return name.partition("-")[2].startswith("custom")


TINY = {family: ModelSpec(family, "tiny") for family in FAMILIES}
# The matrix's covers draw on these. Llama's weights can be rearranged into each, and each has a wide form for vLLM.
CORE = ("llama", "mistral", "qwen2", "qwen2_moe", "gemma", "qwen3", "qwen3_moe", "mixtral", "gemma2")
SMALL = {family: ModelSpec(family, "small", SMALL_MODEL if family == "llama" else "") for family in CORE}
FULL = (
    ModelSpec("llama", "full", "meta-llama/Llama-2-7b-hf", "2_7b"),
    ModelSpec("llama", "full", "meta-llama/Llama-3.1-8B", "3_1_8b"),
    ModelSpec("mistral", "full", "mistralai/Mistral-7B-Instruct-v0.2", "7b_instruct"),
    ModelSpec("qwen2", "full", "Qwen/Qwen2-0.5B-Instruct", "0_5b_instruct"),
    ModelSpec("qwen2", "full", "Qwen/Qwen2-7B", "7b"),
    ModelSpec("qwen2_moe", "full", "Qwen/Qwen1.5-MoE-A2.7B", "a2_7b"),
    ModelSpec("qwen2_moe", "full", "Qwen/Qwen2-57B-A14B-Instruct", "57b_instruct"),
    ModelSpec("gemma", "full", "google/gemma-1.1-2b-it", "2b_it"),
    ModelSpec("qwen3", "full", "Qwen/Qwen3-8B", "8b"),
    ModelSpec("qwen3_moe", "full", "Qwen/Qwen3-30B-A3B", "30b_a3b"),
    ModelSpec("mixtral", "full", "mistralai/Mixtral-8x7B-v0.1", "8x7b"),
    ModelSpec("gemma2", "full", "google/gemma-2-9b", "9b"),
    ModelSpec("gemma3_text", "full", "google/gemma-3-1b-it", "1b_it"),
    ModelSpec("gemma3", "full", "google/gemma-3-4b-it", "4b_it"),
    ModelSpec("phi3", "full", "microsoft/Phi-3.5-mini-instruct", "3_5_mini_instruct"),
    ModelSpec("phi3", "full", "microsoft/phi-4", "4"),
    ModelSpec("granite", "full", "ibm-granite/granite-3.3-8b-instruct", "3_3_8b_instruct"),
    ModelSpec("gpt_oss", "full", "openai/gpt-oss-20b", "20b"),
    ModelSpec("deepseek_v2", "full", "deepseek-ai/DeepSeek-V2-Lite", "lite"),
    ModelSpec("deepseek_v3", "full", "deepseek-ai/DeepSeek-V3", "671b"),
)
SPECS = {"tiny": tuple(TINY.values()), "small": tuple(SMALL.values()), "full": FULL}
TINY_GPTQ = {family: ModelSpec(family, "tiny", label="gptq") for family in FAMILIES}
ODD = {family: ModelSpec(family, "tiny", label="odd") for family in FAMILIES}
BARE = {family: ModelSpec(family, "tiny", label="bare") for family in FAMILIES}
WIDE = {family: ModelSpec(family, "tiny", label="wide") for family in CORE}
SMALL_GPTQ = ModelSpec("llama", "small", label="gptq")
UNQUANTIZED = {SMALL_GPTQ: SMALL["llama"]}
SEGMENTERS = {tier: ModelSpec(_CLIPSEG, tier, DEFAULT_MODEL if tier == "full" else "") for tier in TIERS}
_BY_FAMILY = (spec for specs in (TINY, SMALL, ODD, BARE, WIDE, TINY_GPTQ) for spec in specs.values())
_ALL = (*_BY_FAMILY, *FULL, SMALL_GPTQ, *SEGMENTERS.values())
NAMED = {spec.name: spec for spec in _ALL}


def named_spec(name: str, trusts_code: bool = False) -> ModelSpec:
    """One of the suite's, or a folder or hub name."""
    return NAMED[name] if name in NAMED and not Path(name).exists() else custom_spec(name, trusts_code)
