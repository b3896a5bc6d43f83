"""Thirty faults that shipped. docs/results.md names the source of each."""

import functools
import re
from dataclasses import dataclass

from gaudi_models.suite.cases.selection import Selection
from gaudi_models.suite.cases.workloads import GENERATED
from gaudi_models.suite.results import Status
from gaudi_models.suite.samples.specs import CORE
from gaudi_models.triage.locate.locator import locate

_HERE, _BASIC, _GAUDI = "tests.detection.plants", "tests.faults", "tests.hpu.faults"
_QUANT, _QUANTIZED_CASES = "tests.quant.faults", r"fp8|gptq|tiled"
_WRONG = r"(KL|log-probability error) \S+ is over"
_WRONG_AT_ONCE = f"first bad step 1: {_WRONG}"
_RECOMPILES = "shapes compiled after warm-up"
_CASES_PER_DTYPE = 2


@functools.cache
def _ordinary_cases():
    """The triggers were written for the fixed workloads."""
    fixed = [
        case for case in Selection().output_cases() if case.workload not in GENERATED and not case.spec.is_unstored
    ]
    return [*fixed, *Selection().eval_cases()]


@dataclass(frozen=True)
class Fault:
    id: str
    what: str
    plant: str
    trigger: str  # searched for in case ids: where the fault can show at all
    reason: str  # searched for in the verdict: what a right finding says
    of_rounding: bool = False  # so that fp32 hides it

    @property
    def of_quantization(self):
        return self.plant.startswith(_QUANT)

    def cases(self):
        """The first few of plain `pytest`'s own cases that hold the trigger, in each dtype."""
        found = [case for case in _ordinary_cases() if re.search(self.trigger, case.id)]
        found = [case for case in found if self.of_quantization or not re.search(_QUANTIZED_CASES, case.id)]
        found.sort(key=lambda case: case.spec.family not in CORE)  # Triage knows each operation of the core's.
        by_dtype = ([case for case in found if f"-{dtype}" in case.id] for dtype in ("bf16", "fp32", "fp16"))
        return [case for cases in by_dtype for case in cases[:_CASES_PER_DTYPE]]

    def judge(self, suite, case):
        return suite.with_fault(self.plant).judge(suite.scenario(case))

    def locate(self, suite, case, outcome):
        """Triage's layer, operation and phase, or None if it names none."""
        found = locate(suite.with_fault(self.plant), suite.scenario(case), outcome).departure
        return found and (found.layer, found.operation, found.phase)

    def caught_by(self, outcome):
        return outcome.status is Status.REGRESSION and bool(re.search(self.reason, outcome.summary))


def _fault(number, what, plant, trigger, reason, module=_HERE, of_rounding=False):
    return Fault(f"K{number:02}", what, f"{module}:{plant}", trigger, reason, of_rounding)


FAULTS = (
    _fault(
        1,
        "large scores rounded to bf16",
        "scores_rounded_to_bf16",
        "qwen2-tiny-.*bf16$",
        _WRONG,
        _BASIC,
        of_rounding=True,
    ),
    _fault(
        2, "decode softmax shifted by a constant", "decode_softmax_with_a_constant_maximum", "qwen2-tiny", "step 2: "
    ),
    _fault(3, "scale applied twice", "scale_applied_twice", "llama-tiny", _WRONG_AT_ONCE),
    _fault(
        4,
        "flash with a scale 6% off, on real weights",
        "flash_scale_six_percent_off",
        "llama-small.*bf16$",
        f"{_WRONG}|lean as if the attention scores",
    ),
    Fault("K04b", "flash without the soft cap", f"{_HERE}:flash_without_the_soft_cap", "gemma2-tiny-flash", _WRONG),
    _fault(
        5, "causal flag drops the padding", "causal_flag_forgets_padding", "tiny-flash_causal", _WRONG_AT_ONCE, _BASIC
    ),
    _fault(6, "no causal mask outside `generate`", "no_causal_mask_outside_generate", "gemma-tiny.*rows", "drift|lost"),
    _fault(7, "sliding window ignored", "window_ignored", "mistral-tiny", _WRONG),
    _fault(8, "one unused cache slot visible", "one_unused_slot_visible", "llama-tiny", _WRONG),
    _fault(
        9, "crash past the position limit", "growing_the_rope_table_crashes", "mistral-tiny.*long", "AttributeError"
    ),
    _fault(10, "reused cache not cleared", "reused_cache_not_cleared", "llama-tiny-eager-reuse", "(KL|error) inf"),
    _fault(11, "flash attention bypasses FP8", "flash_bypasses_fp8", "tp1.*flash_fp8$", "bypasses FP8", _QUANT),
    _fault(
        12, "index read back at each step", "position_read_between_steps", "internal-tp1.*emulated", "waits", _GAUDI
    ),
    _fault(
        13,
        "prefill runs over the output slots",
        "prefill_over_the_output_slots",
        "mistral-tiny-eager-reuse",
        "positions",
    ),
    _fault(14, "warm-up skips the samplers", "warm_up_skips_the_samplers", "chat.*emulated", _RECOMPILES),
    _fault(
        15,
        "warm-up stops below the top bucket",
        "warm_up_stops_below_the_top_bucket",
        "ternal-tp1.*emulated",
        "after warm-up",
    ),
    _fault(
        16, "logits taken from right padding", "logits_of_the_last_position_only", "ternal.*all_logits", _WRONG_AT_ONCE
    ),
    _fault(17, "beams keep their cache rows", "beams_keep_their_cache_rows", "tp1.*beams$", _WRONG),
    _fault(18, "EOS sought in the last slot", "eos_sought_in_the_last_slot", "llama-tiny", "ended after 1 tokens"),
    _fault(
        19, "a row with no EOS cut to one token", "no_eos_read_as_eos_at_zero", "llama-tiny", "row 3.*ended after 1 "
    ),
    _fault(20, "sampler upset by bf16", "sampler_sums_in_bf16", "tiny.*tp1.*chat$", "draws"),
    _fault(21, "no generation prompt", "generation_prompt_missing", "tiny.*tp1.*chat$", "prompt ids differ", _BASIC),
    _fault(22, "bias added on every rank", "bias_added_before_the_sum", "llama-tiny.*tp2", _WRONG_AT_ONCE),
    _fault(23, "experts summed twice", "experts_summed_twice", r"moe-tiny.*tp2-\w+$", _WRONG_AT_ONCE),
    _fault(24, "shared expert summed once a rank", "shared_expert_whole_on_every_rank", r"moe-tiny.*tp2-\w+$", _WRONG),
    _fault(25, "router split over ranks", "router_split_over_ranks", r"moe-tiny.*tp2-\w+$", _WRONG),
    _fault(
        26, "all KV heads assumed on each rank", "cache_sized_for_all_kv_heads", "mistral-tiny.*tp2", "raised.*shape"
    ),
    _fault(27, "no BOS in lm-eval", "bos_missing", "gemma-tiny.*rows", "drift|lost", _BASIC),
    _fault(
        28,
        "Gaudi 2's FP8 rule doubles 8-bit integers too",
        "gaudi2_doubles_8_bit_scales",
        "qwen2-tiny_gptq.*gaudi2",
        _WRONG_AT_ONCE,
        _QUANT,
    ),
    _fault(29, "GPTQ's v2 zeros read as v1", "v2_zeros_read_as_v1", "gemma-tiny_gptq", _WRONG_AT_ONCE, _QUANT),
    _fault(
        30, "GPTQ's groups taken as contiguous", "groups_taken_as_contiguous", "llama-tiny_gptq", _WRONG_AT_ONCE, _QUANT
    ),
)
# Where each fault that changes numbers inside a layer does so first: layer, operation and phase.
PLACES = {
    "K01": (0, "attention scores", "prefill"),
    "K02": (0, "attention scores", "decode"),
    "K03": (0, "attention scores", "prefill"),
    "K04": (0, "attention scores", "prefill"),
    "K04b": (0, "attention scores", "prefill"),
    "K05": (0, "attention mask", "prefill"),
    "K06": (0, "attention mask", "prefill"),
    "K07": (0, "attention mask", "prefill"),
    "K08": (0, "attention mask", "decode"),
    "K10": (0, "cached keys", "decode"),
    "K22": (0, "o_proj", "prefill"),
    "K23": (1, "MLP output", "prefill"),  # the tiny checkpoint's layer 0 has no experts
    "K24": (1, "shared expert", "prefill"),
    "K25": (1, "router", "prefill"),
    "K28": (0, "q_proj", "prefill"),
    "K29": (0, "q_proj", "prefill"),
    "K30": (0, "q_proj", "prefill"),
}
