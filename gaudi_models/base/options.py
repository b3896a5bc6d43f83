"""One run's options. They travel as one record, and are checked once, here."""

import re
from dataclasses import dataclass, replace

from gaudi_models.base import limits
from gaudi_models.base.fp8_config import Fp8Config
from gaudi_models.errors import OptionError, Rule, first_broken

DTYPES = ("float32", "bfloat16", "float16")
ATTENTION_PATHS = ("eager", "flash", "flash_causal")
FUSED_OPS = ("rope", "rms_norm", "experts")
CONCURRENCIES = tuple(2**exponent for exponent in range(10))
OF_A_SERVER = ("prefix_cache", "chunked_prefill", "small_cache", "fp8_cache")  # fields of `RunOptions`
HPU_MODES = ("lazy", "eager")
EMULATED = "hpu-emulated"
GAUDI_DEVICES = ("hpu", EMULATED)
EMULATED_CARDS = {"gaudi2": 96 * 2**30, "gaudi3": 128 * 2**30}  # bytes of memory
EMULATED_CARD_COUNT = 8
EMULATED_TIMINGS = "These are the emulator's timings on a CPU. They say nothing of a Gaudi's speed."
ROUNDINGS = ("activations", "cache")  # what another engine may round to FP8 by itself
NOTHING = "nothing"  # It rounds neither, whatever the checkpoint declares.


def rounding_flaw(rounds: tuple[str, ...]) -> str | None:
    if set(rounds) <= set(ROUNDINGS) or rounds == (NOTHING,):
        return None
    return f"takes {' or '.join(ROUNDINGS)} or both, or else {NOTHING}, and not {','.join(rounds)!r:.60}"


def precision_name(dtype: str, engine_rounds: tuple[str, ...]) -> str:
    """Returns a name such as bfloat16+cache. FP8's steps magnify the least difference, so fp32 gets bf16's noise."""
    if dtype == "float32" and not set(engine_rounds) & set(ROUNDINGS):
        return dtype
    return "+".join([dtype.replace("float32", "bfloat16"), *sorted(set(engine_rounds))])


@dataclass(frozen=True)
class RunOptions:
    device: str = "cpu"
    dtype: str = "float32"
    attention: str = "eager"
    softmax_bf16: bool = False
    use_kv_cache: bool = True
    reuse_cache: bool = False
    bucket_size: int = 0  # 0: one shape for the whole request
    bucket_internal: bool = False
    trim_logits: bool = True
    graphs: bool = False
    limit_graphs: bool = False  # leave prefill uncaptured
    compile: bool = False
    static_compile: bool = False  # compile each length apart
    recompute: bool = False  # in prefill, the fused attention keeps no probabilities
    fast_softmax: bool = False
    plain_ops: tuple[str, ...] = ()  # those of FUSED_OPS that run as plain torch
    hpu_mode: str = ""  # empty: see gaudi.mode
    emulated_card: str = "gaudi2"
    emulated_release: str = "1.24.1"
    fp8: Fp8Config | None = None
    flash_fp8: bool = False  # whether flash attention multiplies in FP8 too
    adapter: str = ""  # a folder that PEFT saved
    input_embeds: bool = False  # prompts enter the model as embeddings
    batch_split: int = 1  # parts of the batch in prefill's attention
    decode_batch_split: int = 1
    engine_rounds: tuple[str, ...] = ()  # those of ROUNDINGS that count beside the checkpoint's own, or NOTHING
    # These are for an engine that starts a server.
    prefix_cache: bool = False
    chunked_prefill: bool = False  # with a small token budget
    small_cache: bool = False  # so that a few requests fill it
    fp8_cache: bool = False

    @property
    def sets_a_server(self) -> bool:
        return any(getattr(self, name) for name in OF_A_SERVER)

    @property
    def quantizes(self) -> Fp8Config | None:
        return None if self.fp8 is None or self.fp8.measures else self.fp8

    def with_plain_ops(self, more: tuple[str, ...]) -> "RunOptions":
        return replace(self, plain_ops=tuple(op for op in FUSED_OPS if op in (*self.plain_ops, *more)))

    def rounds_attention(self, module: str) -> bool:
        """Whether this attention's two products take FP8. The lists name its parts as optimum-habana does."""
        if not (config := self.quantizes):
            return False
        if self.attention == "eager":
            return config.admits("Matmul", f"{module}.matmul_qk", f"{module}.matmul_av")
        return self.flash_fp8 and config.admits("ModuleFusedSDPA", f"{module}.fused_scaled_dot_product_attention")

    @property
    def precision(self) -> str:
        """The rounding that this run asks for. The same rounding in transformers sets its limits."""
        rounds = self.fast_softmax or (self.softmax_bf16 and (self.on_gaudi or self.attention == "eager"))
        # FP8's steps magnify the least difference, so even an fp32 run is held to bf16's noise there.
        dtype = "bfloat16_scores" if rounds else "bfloat16" if self.quantizes else self.dtype
        return precision_name(dtype, self.engine_rounds)

    @property
    def on_gaudi(self) -> bool:
        return self.device in GAUDI_DEVICES

    @property
    def needed_mode(self) -> str:
        """Empty if either of Gaudi's modes will do."""
        return self.hpu_mode or ("lazy" if self.graphs else "eager" if self.compile else "")

    def __post_init__(self) -> None:
        bucketed = self.bucket_size > 0
        rules = (
            (not (flaw := rounding_flaw(self.engine_rounds)), f"--engine_rounds {flaw}"),
            (self.dtype in DTYPES, f"dtype {self.dtype!r} is not one of {DTYPES}"),
            (self.attention in ATTENTION_PATHS, f"attention {self.attention!r} is not one of {ATTENTION_PATHS}"),
            (0 <= self.bucket_size <= limits.TOKENS, f"--bucket_size must be positive, and at most {limits.TOKENS:,}"),
            (min(self.batch_split, self.decode_batch_split) >= 1, "--attn_batch_split must be at least 1"),
            (self.dtype == "bfloat16" or not self.softmax_bf16, "--attn_softmax_bf16 needs --bf16"),
            (self.use_kv_cache or not self.reuse_cache, "--reuse_cache needs --use_kv_cache"),
            (self.use_kv_cache or not self.bucket_internal, "--bucket_internal needs --use_kv_cache"),
            (bucketed or not self.bucket_internal, "--bucket_internal needs a positive --bucket_size"),
            (
                self.bucket_internal or not (self.reuse_cache and bucketed),
                "--reuse_cache with --bucket_size needs --bucket_internal: a reused cache cannot grow",
            ),
            (self.graphs or not self.limit_graphs, "--limit_hpu_graphs needs --use_hpu_graphs"),
            (self.compile or not self.static_compile, "--force_static_compile needs --torch_compile"),
            (self.dtype != "float16" or not self.fp8, "FP8 needs --bf16 or float32: Gaudi's casts refuse float16"),
            (bool(self.fp8) or not self.flash_fp8, "--flash_attention_fp8 needs QUANT_CONFIG"),
            (self.attention != "eager" or not self.flash_fp8, "--flash_attention_fp8 needs --use_flash_attention"),
        )
        if message := first_broken(*rules, *self._gaudi_rules()):
            raise OptionError(message)

    def _gaudi_rules(self) -> list[Rule]:
        gaudi, fast, mode = self.on_gaudi, "--flash_attention_fast_softmax", self.needed_mode
        return [
            (gaudi or not self.fast_softmax, f"{fast} needs a Gaudi"),
            (self.dtype == "bfloat16" or not self.fast_softmax, f"{fast} needs --bf16"),
            (self.attention != "eager" or not self.fast_softmax, f"{fast} needs --use_flash_attention"),
            (set(self.plain_ops) <= set(FUSED_OPS), f"--plain_ops takes {', '.join(FUSED_OPS)}"),
            (self.hpu_mode in ("", *HPU_MODES), f"--hpu_mode {self.hpu_mode!r} is not one of {HPU_MODES}"),
            (gaudi or not self.hpu_mode, "--hpu_mode needs a Gaudi"),
            (not (gaudi and self.graphs) or mode == "lazy", "--use_hpu_graphs needs lazy mode, not --hpu_mode eager"),
            (
                not (gaudi and self.compile) or mode == "eager",
                "on a Gaudi --torch_compile needs eager mode, so neither --use_hpu_graphs nor --hpu_mode lazy",
            ),
            (self.emulated_card in EMULATED_CARDS, f"--emulated_card must be {' or '.join(EMULATED_CARDS)}"),
            (bool(re.fullmatch(r"\d+(\.\d+)+", self.emulated_release)), "--emulated_release must be like 1.22.0"),
        ]


def stated_rounding(options: RunOptions) -> list[str]:
    """Returns what the user says that the engine rounds by itself."""
    return [each for each in ROUNDINGS if each in options.engine_rounds]
