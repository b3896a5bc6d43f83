"""One cell of the matrix, and its id."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from gaudi_models.base.fp8_config import Fp8Config
from gaudi_models.base.options import (
    CONCURRENCIES,
    EMULATED,
    EMULATED_CARDS,
    FUSED_OPS,
    HPU_MODES,
    OF_A_SERVER,
    RunOptions,
)
from gaudi_models.errors import OptionError
from gaudi_models.suite.cases.timing import Size
from gaudi_models.suite.cases.workloads import FINETUNE, GENERATED, MEASURE, PROMPTS, SEARCHES, TRAFFIC, WARM_UP
from gaudi_models.suite.samples.specs import NAMED, ModelSpec, is_custom

BUCKET_SIZE = 32
WORLD_SIZES = (1, 2, 4, 8)
SEEDED_ADAPTERS = ("lora", "prefix")
SEEDED = "seeded:"  # starts the options' name for one, until its folder has been built
_PARALLEL_TRAINING = ("zero1", "zero2", "zero3", "ulysses", "ulysses_zero3")
_WORKLOADS = ("long", "chat", "tiled", "32k", *GENERATED, *SEARCHES, MEASURE, FINETUNE, PROMPTS, *TRAFFIC, WARM_UP)
_OF_SEGMENTATION = ("dtype", "fast_path", "hpu_mode", "emulated_card")

# Each axis, with the word that each of its values puts in an id. An axis added later must
# give its default no word, so that existing ids stay as they are.
AXES: dict[str, dict[Any, str]] = {
    "attention": {"eager": "eager", "flash": "flash", "flash_causal": "flash_causal"},
    "reuse_cache": {False: "no_reuse", True: "reuse"},
    "bucketing": {"none": "bucket_none", "external": "bucket_external", "internal": "bucket_internal"},
    "world_size": {size: f"tp{size}" for size in WORLD_SIZES},
    "dtype": {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"},
    "fp8": {
        "": "",
        "maxabs_hw": "fp8",
        "unit_scale": "fp8_unit",
        "maxabs_pow2": "fp8_pow2",
        "act_maxabs_pow2_weights_pcs_maxabs_pow2": "fp8_per_channel",
    },
    "flash_fp8": {False: "", True: "flash_fp8"},
    "fast_path": {"": "", "graphs": "graphs", "decode_graphs": "decode_graphs", "compile": "compile"},
    "trim_logits": {True: "", False: "all_logits"},
    **{name: {False: "", True: name} for name in OF_A_SERVER},
    "concurrency": {0: ""} | {count: f"concurrency{count}" for count in CONCURRENCIES},
    "workload": {"mixed": ""} | {name: name for name in _WORKLOADS},
    "adapter": {"": ""} | {kind: kind for kind in SEEDED_ADAPTERS},
    "input_embeds": {False: "", True: "embeds"},
    "kv_cache": {True: "", False: "no_kv_cache"},
    "batch_split": {False: "", True: "batch_split"},
    "training": {"": "", "plain": "train"} | {way: f"train_{way}" for way in _PARALLEL_TRAINING},
    "checkpointing": {False: "", True: "checkpointing"},
    "softmax": {"": "", "bf16": "softmax_bf16", "fast": "fast_softmax"},
    "recompute": {False: "", True: "recompute"},
    "fused_ops": {True: "", False: "plain_ops"},
    "hpu_mode": {"": ""} | {mode: f"{mode}_mode" for mode in HPU_MODES},
    "emulated_card": {"": ""} | {card: f"emulated_{card}" for card in EMULATED_CARDS},
}


@dataclass(frozen=True)
class Case:
    spec: ModelSpec
    attention: str = "flash"
    reuse_cache: bool = True
    bucketing: str = "internal"
    world_size: int = 1
    dtype: str = "bfloat16"
    fast_path: str = ""
    trim_logits: bool = True
    workload: str = "mixed"
    softmax: str = ""  # empty: in fp32
    recompute: bool = False
    fused_ops: bool = True
    hpu_mode: str = ""  # empty: not on a Gaudi
    emulated_card: str = ""  # if set, the case runs on the emulator, whatever the run's device
    fp8: str = ""  # the scale method
    flash_fp8: bool = False
    adapter: str = ""
    input_embeds: bool = False
    batch_split: bool = False
    training: str = ""  # if set, the ranks are those of ZeRO or Ulysses, and not of tensor parallelism
    checkpointing: bool = False
    kv_cache: bool = True
    prefix_cache: bool = False
    chunked_prefill: bool = False
    small_cache: bool = False
    fp8_cache: bool = False
    concurrency: int = 0  # how many requests are in a server while it is timed
    size: Size | None = None  # It is timed at this size, in place of its workload.
    eval_rows: int = 0  # If set, it is a case of the lm-eval gate, with this many questions of each task.

    @property
    def gate(self) -> str:
        """The one that judges whether its results are right."""
        return "segmentation" if self.spec.segments else "training" if self.training else "outputs"

    @property
    def words(self) -> dict[str, str]:
        """By axis."""
        axes = _OF_SEGMENTATION if self.spec.segments else AXES
        words = {axis: word for axis in axes if (word := AXES[axis][getattr(self, axis)])}
        return words | ({"size": self.size.word} if self.size else {})

    @property
    def id(self) -> str:
        rows = [f"rows{self.eval_rows}"] if self.eval_rows else []
        return "-".join([self.spec.name, *self.words.values(), *rows])

    @property
    def valid(self) -> bool:
        return not (
            (self.reuse_cache and self.bucketing == "external")
            or (not self.kv_cache and (self.reuse_cache or self.bucketing == "internal" or self.training))
            or (self.softmax and self.dtype != "bfloat16")
            or (self.attention == "eager" and (self.recompute or self.softmax == "fast"))
            or (self.hpu_mode == "lazy" and self.fast_path == "compile")
            or (self.hpu_mode == "eager" and self.fast_path.endswith("graphs"))
            or (self.emulated_card and not self.hpu_mode)
            or (self.size and (self.spec.segments or self.training))
            or (self.fp8 and (self.dtype == "float16" or self.spec.is_gptq))
            or (self.flash_fp8 and (self.attention == "eager" or not self.fp8))
            or (self.fp8 and (self.adapter or self.workload in SEARCHES))
            or (self.workload == MEASURE and not self._can_measure)
            or (self.adapter == "prefix" and not self.spec.takes_a_prefix)
            or (self.adapter == "lora" and self.spec.is_gptq)
            or not (self._can_train if self.training else not self.checkpointing and self.workload != FINETUNE)
        )

    @property
    def _can_measure(self) -> bool:
        """As the reference measures: plain weights in fp32, and the head at every position."""
        changed = self.fp8, self.adapter, self.fast_path, self.trim_logits, self.batch_split, self.spec.is_gptq
        return self.dtype == "float32" and not any(changed)

    @property
    def _can_train(self) -> bool:
        of_generation = self.reuse_cache, self.bucketing != "none", self.fast_path, not self.trim_logits
        return not (
            any((*of_generation, self.fp8, self.spec.is_gptq, self.adapter, self.input_embeds, self.batch_split))
            or self.workload not in ("mixed", FINETUNE)
            or self.dtype == "float16"
            or (self.training == "plain" and self.world_size > 1)
            or (self.training.startswith("ulysses") and self.world_size == 1)
            or ("zero" in self.training and self.emulated_card)  # DeepSpeed's own use of the card is not emulated
        )

    def device(self, run_device: str) -> str:
        return EMULATED if self.emulated_card else run_device

    def plain(self) -> "Case":
        """The nearest case that asks for no cache mode, fast path or choice of kernel."""
        attention = "eager" if self.attention == "eager" else "flash"
        kept = {axis: getattr(self, axis) for axis in ("world_size", "dtype", "workload", "hpu_mode", "emulated_card")}
        return Case(self.spec, attention, reuse_cache=False, bucketing="none", **kept)

    def options(self, device: str) -> RunOptions:
        return RunOptions(
            device=self.device(device),
            dtype=self.dtype,
            attention=self.attention,
            use_kv_cache=self.kv_cache,
            reuse_cache=self.reuse_cache,
            bucket_size=0 if self.bucketing == "none" else BUCKET_SIZE,
            bucket_internal=self.bucketing == "internal",
            trim_logits=self.trim_logits,
            graphs=self.fast_path in ("graphs", "decode_graphs"),
            limit_graphs=self.fast_path == "decode_graphs",
            compile=self.fast_path == "compile",
            softmax_bf16=self.softmax == "bf16",
            fast_softmax=self.softmax == "fast",
            recompute=self.recompute,
            plain_ops=() if self.fused_ops else FUSED_OPS,
            hpu_mode=self.hpu_mode,
            emulated_card=self.emulated_card or RunOptions.emulated_card,
            fp8=Fp8Config(self.fp8) if self.fp8 else None,
            flash_fp8=self.flash_fp8,
            adapter=self.adapter and SEEDED + self.adapter,
            input_embeds=self.input_embeds,
            batch_split=1 + self.batch_split,
            decode_batch_split=1 + self.batch_split,
            **{name: getattr(self, name) for name in OF_A_SERVER},
        )


def parse_case(case_id: str, specs: Iterable[ModelSpec]) -> Case:
    words = case_id.split("-")
    spec = next((spec for spec in specs if spec.name == "-".join(words[:2])), None)
    if spec is not None:
        values = {axis: value for axis in AXES for value, word in AXES[axis].items() if word in words[2:]}
        case = Case(spec, **values, size=Size.in_word(words[-1]))
        if case.id == case_id and case.valid:
            return case
    if words[-1].startswith("rows"):
        raise OptionError(f"{case_id} is an lm-eval case: ask for --gate lm-eval --case {'-'.join(words[:-1])}")
    if spec is None and is_custom(case_id):
        raise OptionError(f"{case_id} is not a case id of the given --model and --label; a failure's command has both")
    raise OptionError(f"{case_id} is not a case id; `pytest --collect-only -q --model=M` lists some")


def is_case_id(case_id: str) -> bool:
    """Of one of the suite's checkpoints, or of any custom one."""
    family, tier, *_ = *case_id.split("-"), ""
    custom = [ModelSpec(family, "custom", label=tier.removeprefix("custom_"))] if tier.startswith("custom") else []
    try:
        parse_case(case_id, [*NAMED.values(), *custom])
    except OptionError:
        return False
    return True
