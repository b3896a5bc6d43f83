"""Recognising how a checkpoint was quantised, from its config, a side file or its tensors."""

import re
from typing import TYPE_CHECKING, Any

from safetensors import safe_open

from gaudi_models.base.files import read_json
from gaudi_models.inputs.settings import Settings

if TYPE_CHECKING:
    from gaudi_models.inputs.checkpoint import Checkpoint

CONFIG_KEYS = ("quantization_config", "compression_config")  # The second is compressed-tensors' old one.
# Each side file implies a format, unless it names another.
SIDE_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}
FORMATS = ("awq", "compressed-tensors", "fp8", "gptq", "modelopt", "mxfp4")
_AUTO_ROUND, _FBGEMM, _OLD_SPELLING = ("auto-round", "intel/auto-round"), "fbgemm_fp8", "compressed_tensors"
METHODS = (*FORMATS, *_AUTO_ROUND, _FBGEMM, _OLD_SPELLING)  # Each is a `quant_method` that may mean one of the formats.
UNKNOWN = "unknown"
USUAL_BLOCK = 128  # FP8's, where no config states one
# These scale what passes through the model, and no weight.
RUN_TIME_SCALE = re.compile(r"(\.([qkv]|kv|prob|activation)|[._]input)_(scale|zero_point)$|\.input_scale_ub$")
# These end the names of the tensors that only a quantised checkpoint has.
_QUANTIZED_PART = re.compile(
    r"[._](qweight|qzeros|g_idx|weight_(packed|scale|scale_inv|scale_2|global_scale|zero_point)|pre_quant_scale)$"
    r"|\.([kv]|kv|input)_scale$|_proj_(blocks|scales|scale|scale_inv)$"
)


def quantization_of(checkpoint: "Checkpoint") -> str:
    """Returns the format's short name, which stored costs carry. It is empty for plain weights."""
    if not (declared := declarations(checkpoint)):
        return _inferred(checkpoint)
    values = declared[0].values
    method = str(values.get("quant_method") or "").lower()
    if method in _AUTO_ROUND and "int" in str(values.get("data_type", "int")):
        return "awq" if "awq" in str(values.get("packing_format") or values.get("backend")) else "gptq"
    if method == _FBGEMM or (method == "auto-round" and values.get("data_type") in ("fp", "fp8", "fp8_sym")):
        return "fp8"
    if not method and "quant_algo" in values:
        return "modelopt"
    return method.replace(_OLD_SPELLING, "compressed-tensors") or _inferred(checkpoint) or UNKNOWN


def declarations(checkpoint: "Checkpoint") -> list[Settings]:
    """Returns what config.json says of quantisation, and then what each side file says."""
    settings, path = checkpoint.settings, checkpoint.folder / "config.json"
    found = [
        Settings(config[key], f"{path}, {key}")
        for config in nested_configs(settings)
        for key in CONFIG_KEYS
        if config.get(key) not in (None, {})
    ]
    for name, method in SIDE_FILES.items():
        if (path := checkpoint.folder / name).is_file():
            values = Settings(read_json(path), str(path)).values
            if name != "quant_config.json" or "w_bit" in values:  # Other tools use that name too.
                values = Settings(values.get("quantization", values), str(path)).values  # ModelOpt nests them.
                found.append(Settings({"quant_method": method} | values, str(path)))
    return found


def declared_rounding(checkpoint: "Checkpoint") -> tuple[str, ...]:
    """Returns which of "activations" and "cache" an engine rounds if it obeys the checkpoint."""
    method, declared = checkpoint.quantization, declarations(checkpoint)
    values = {key: value for each in declared[::-1] for key, value in each.values.items()}
    if method == "compressed-tensors":
        inputs = any(any(schemes(each, "input_activations")) for each in declared)
    elif method == "modelopt":
        inputs = values.get("quant_algo") not in (None, "FP8_PB_WO")
    else:
        inputs = method == "fp8" and values.get("act_bits", 8) == 8
    cache = any(values.get(key) for key in ("kv_cache_scheme", "kv_cache_quant_algo", "static_kv_dtype"))
    return tuple(name for name, rounds in (("activations", inputs), ("cache", cache)) if rounds)


def schemes(declared: Settings, kind: str) -> list[Settings | None]:
    """Returns what each of compressed-tensors' groups says of its "weights" or its "input_activations"."""
    groups = Settings(declared.values.get("config_groups") or {}, f"{declared.source}, config_groups")
    found = [Settings(group, f"{groups.source}, {name}") for name, group in groups.values.items()]
    return [Settings(group.values[kind], f"{group.source}, {kind}") if group.has(kind) else None for group in found]


def weight_schemes(checkpoint: "Checkpoint") -> list[Settings]:
    return [scheme for each in declarations(checkpoint)[:1] for scheme in schemes(each, "weights") if scheme]


def stated_blocks(checkpoint: "Checkpoint") -> list[tuple[int, int]]:
    """Returns the height and width of each kind of block that shares a scale."""
    of_groups = weight_schemes(checkpoint)
    stated = [each.integers("weight_block_size") for each in declarations(checkpoint)]
    stated += [each.integers("block_structure") for each in of_groups]
    stated += [[1, each.integer("group_size", minimum=-1)] for each in of_groups if each.has("group_size")]
    return [(each[0], each[-1]) for each in stated if each] or [(USUAL_BLOCK, USUAL_BLOCK)]


def nested_configs(settings: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns config.json's own object, and then those of the model's parts, such as its text side."""
    parts = (value for key, value in settings.items() if key.endswith("_config") and key not in CONFIG_KEYS)
    return [settings, *(each for part in parts if isinstance(part, dict) for each in nested_configs(part))]


def stored_dtypes(checkpoint: "Checkpoint") -> dict[str, str]:
    """Returns each stored tensor's type as safetensors spells it, such as F8_E4M3."""
    dtypes: dict[str, str] = {}
    for path in sorted(set(checkpoint.tensor_files.values())):
        with safe_open(path, framework="pt") as file:
            names = file.keys()
            dtypes |= {name: file.get_slice(name).get_dtype() for name in names}
    return dtypes


def is_quantized_part(name: str, dtype: str) -> bool:
    """Tells whether a tensor is a scale or holds codes, so that it means nothing to a plain model."""
    holds_codes = dtype.startswith(("F8", "F6", "F4")) or (name.endswith(".weight") and dtype[0] in "IU")
    return holds_codes or bool(_QUANTIZED_PART.search(name))


def _inferred(checkpoint: "Checkpoint") -> str:
    parts = [name for name, dtype in stored_dtypes(checkpoint).items() if is_quantized_part(name, dtype)]
    if packed := next((name.removesuffix(".qweight") for name in parts if name.endswith(".qweight")), None):
        # AWQ packs along the outputs, so its codes are as wide as its zeros.
        widths = {checkpoint.shape(f"{packed}.{part}")[1:] for part in ("qweight", "qzeros")}
        return "awq" if len(widths) == 1 else "gptq"
    signs = {"_proj_blocks": "mxfp4", "scale_inv": "fp8", "weight_packed": "compressed-tensors", "weight_scale": "fp8"}
    known = (method for sign, method in signs.items() if any(name.endswith(sign) for name in parts))
    return next(known, UNKNOWN if parts else "")
