"""The JSON file that QUANT_CONFIG names, in the dialect of Intel Neural Compressor."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from gaudi_models.base.files import read_json
from gaudi_models.errors import OptionError, spelling_hint

CONFIG_VARIABLE = "QUANT_CONFIG"
FP8_LIMITS = {"gaudi2": 240.0, "gaudi3": 448.0}  # other devices have Gaudi 3's


class ScaleMethod(NamedTuple):
    """How a scale is rounded: "unit", "hw", "pow2" or "none"."""

    activations: str
    weights: str
    per_channel: bool = False  # of the weights


SCALE_METHODS = {
    "unit_scale": ScaleMethod("unit", "unit"),
    "maxabs_hw": ScaleMethod("hw", "hw"),
    "maxabs_pow2": ScaleMethod("pow2", "pow2"),
    "maxabs_arbitrary": ScaleMethod("none", "none"),
    "act_maxabs_hw_weights_pcs_maxabs_pow2": ScaleMethod("hw", "pow2", per_channel=True),
    "act_maxabs_pow2_weights_pcs_maxabs_pow2": ScaleMethod("pow2", "pow2", per_channel=True),
}
# Each class that a list may name, and its type here.
_TYPES = {
    **{name: name for name in ("Linear", "KVCache", "Matmul", "ModuleFusedSDPA")},
    # Under tensor parallelism DeepSpeed gives a linear another class, and vLLM has classes of its own.
    **dict.fromkeys(("LinearLayer", "LinearAllreduce", "ScopedLinearAllReduce", "LmHeadLinearAllreduce"), "Linear"),
    "VLLMKVCache": "KVCache",
    "B2BMatmul": "Matmul",
}
_NEVER_QUANTIZED = ("Softmax", "Conv2d", "Embedding")  # so a blocklist has its way
# Each key's values, its default first. Those that are not stored change no result here.
_CHOICES: dict[str, tuple[Any, ...]] = {
    "mode": ("measure", "quantize"),
    "observer": ("maxabs", "maxabs_per_channel"),
    "scale_method": ("maxabs_hw", *(name for name in SCALE_METHODS if name != "maxabs_hw")),
    "measure_exclude": ("output", "none"),
    "fp8_config": ("e4m3",),
    "hp_dtype": ("bf16", "fp32"),
    "scale_format": ("scalar", "const"),
    "device_for_scales": ("gaudi3", "gaudi2"),
    "ignore_modules_wo_measures": ("false", "true"),
    "dynamic_quantization": ("false",),
    "fake_quant": ("false",),
    "quantize_weight": ("false",),
    "use_qdq": ("false",),
    "row_parallel_linear_allreduce_quantization": ("false",),
}
_LISTS = {"allowlist": "whitelist", "blocklist": "blacklist"}  # with their old names
# They say how Neural Compressor goes about its work, whatever their value.
_IGNORED = "method dump_stats_xlsx_path recalc_scales measure_on_hpu seperate_measure_files calibration_sample_interval"
_OTHER_KEYS = ("dump_stats_path", *_IGNORED.split(), *_LISTS, *_LISTS.values())


@dataclass(frozen=True)
class ModuleList:
    types: tuple[str, ...] = ()
    names: tuple[str, ...] = ()  # regular expressions, searched anywhere in a module's path

    def has_name(self, path: str) -> bool:
        return any(re.search(pattern, path) for pattern in self.names)


@dataclass(frozen=True)
class Fp8Config:
    scale_method: str = "maxabs_hw"
    measures: bool = False  # and quantises nothing
    stats_path: str = ""  # a prefix; empty: the suite's reference supplies the measurements
    allowed: ModuleList = ModuleList()
    blocked: ModuleList = ModuleList()
    gaudi2_scales: bool = False
    skips_unmeasured: bool = False
    source: str = ""

    @property
    def method(self) -> ScaleMethod:
        return SCALE_METHODS[self.scale_method]

    @property
    def needs_measurements(self) -> bool:
        return self.method.activations != "unit"

    def admits(self, kind: str, *paths: str) -> bool:
        """Whether modules of this type, which work together, may all be quantised."""
        allowed, blocked = self.allowed, self.blocked
        if kind in blocked.types or (allowed.types and kind not in allowed.types):
            return False
        return all((not allowed.names or allowed.has_name(path)) and not blocked.has_name(path) for path in paths)


def read_fp8_config(path: Path) -> Fp8Config:
    values = read_json(path)
    if not isinstance(values, dict) or "mode" not in values:
        raise OptionError(f'{path}: expected a JSON object with a "mode" of MEASURE or QUANTIZE')
    if unknown := sorted(values.keys() - {*_CHOICES, *_OTHER_KEYS}):
        raise OptionError(
            f"{path}: the key {unknown[0]!r} is not supported{spelling_hint(unknown[0], [*_CHOICES, *_OTHER_KEYS])}"
        )
    chosen = {key: _choice(path, key, values.get(key, choices[0])) for key, choices in _CHOICES.items()}
    prefix = values.get("dump_stats_path", "./hqt_output/measure")
    uses_file = chosen["mode"] == "measure" or chosen["scale_method"] != "unit_scale"
    if not isinstance(prefix, str) or not prefix.isprintable() or (uses_file and not prefix.strip()):
        raise OptionError(f"{path}: dump_stats_path must be the start of a file's path")
    allowed, blocked = (_module_list(path, values, *names) for names in _LISTS.items())
    return Fp8Config(
        scale_method=chosen["scale_method"],
        measures=chosen["mode"] == "measure",
        stats_path=prefix,
        allowed=allowed,
        blocked=blocked,
        gaudi2_scales=chosen["device_for_scales"] == "gaudi2",
        skips_unmeasured=chosen["ignore_modules_wo_measures"] == "true",
        source=str(path),
    )


def _choice(path: Path, key: str, value: Any) -> str:
    if (word := str(value).lower()) not in _CHOICES[key]:
        raise OptionError(f"{path}: {key} = {value!r:.80} is not supported (supported: {', '.join(_CHOICES[key])})")
    return word


def _module_list(path: Path, values: dict[str, Any], key: str, old_key: str) -> ModuleList:
    if key in values and old_key in values:
        raise OptionError(f"{path}: {old_key} is the old name of {key}; keep one of them")
    given = values.get(key, values.get(old_key, {}))
    if isinstance(given, dict) and (unknown := sorted(given.keys() - {"types", "names"})):
        raise OptionError(f'{path}: {key} has the key {unknown[0]!r}, and takes only "types" and "names"')
    if not (
        isinstance(given, dict)
        and all(isinstance(words, list) and all(isinstance(word, str) for word in words) for words in given.values())
    ):
        raise OptionError(f'{path}: {key} must be like {{"types": [], "names": ["lm_head"]}}')
    for pattern in given.get("names", ()):
        try:
            re.compile(pattern)
        except re.error as error:
            raise OptionError(f"{path}: {key} has {pattern!r}, which is no regular expression ({error})") from error
    for name in given.get("types", ()):
        if name not in _TYPES and not (key == "blocklist" and name in _NEVER_QUANTIZED):
            raise OptionError(
                f"{path}: {key} has the type {name!r}, which is none of {', '.join(dict.fromkeys(_TYPES.values()))}"
                f"{spelling_hint(name, _TYPES)}"
            )
    types = (_TYPES.get(name, name) for name in given.get("types", ()))
    return ModuleList(tuple(types), tuple(given.get("names", ())))
