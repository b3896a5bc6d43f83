"""Handing a checkpoint to transformers 4 and 5 alike."""

import json
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gaudi_models.errors import CheckpointError, first_line

if TYPE_CHECKING:
    from gaudi_models.inputs.checkpoint import Checkpoint

_HOW_TO_RUN = ("attn_implementation", "_attn_implementation")


def is_version_4() -> bool:
    import transformers

    return transformers.__version__.startswith("4.")


def transformers_config(checkpoint: "Checkpoint") -> Any:
    """Returns the config as AutoConfig reads it, for plain weights."""
    import transformers

    settings, path = checkpoint.settings, checkpoint.plain_folder / "config.json"
    has_code = "AutoConfig" in (settings.get("auto_map") or {})
    if checkpoint.family not in transformers.CONFIG_MAPPING and not (has_code and checkpoint.trusts_code):
        unknown = f"{path}: transformers {transformers.__version__} does not know the model_type {checkpoint.family!r}"
        raise needs_trust(checkpoint) if has_code else CheckpointError(unknown)
    try:
        if has_code and checkpoint.trusts_code:
            config = transformers.AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=True)
            vars(config).pop("quantization_config", None)
            return config
        with tempfile.TemporaryDirectory() as folder:  # Only from a file does AutoConfig apply all of its rules.
            Path(folder, "config.json").write_text(json.dumps(_adjusted(settings)))
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # Each config class checks its values in its own way.
        cause = " ".join(str(error).split())[:300] or first_line(error)
        raise CheckpointError(f"{path}: transformers {transformers.__version__} cannot read it ({cause})") from error
    config.name_or_path = str(checkpoint.folder)
    return config


def needs_trust(checkpoint: "Checkpoint") -> CheckpointError:
    return CheckpointError(
        f"{checkpoint.folder}: the model_type {checkpoint.family!r} needs the checkpoint's own Python code; "
        "read that code, and then allow it with --trust_remote_code"
    )


def _adjusted(settings: dict[str, Any]) -> dict[str, Any]:
    settings = {key: value for key, value in settings.items() if key not in ("quantization_config", *_HOW_TO_RUN)}
    if isinstance(settings.get("text_config"), dict):
        settings["text_config"] = _adjusted(settings["text_config"])
    if isinstance(pad := settings.get("pad_token_id"), int) and pad < 0:  # as in the first Llama conversions
        settings["pad_token_id"] = None
    if is_version_4():
        # Version 4 would silently ignore version 5's rope settings, and take Gemma's old "gelu" literally.
        if rope := dict(settings.pop("rope_parameters", None) or {}):
            if any(isinstance(each, dict) for each in rope.values()):
                raise ValueError("rope_parameters for each type of layer need transformers 5")
            settings["rope_theta"] = rope.pop("rope_theta", settings.get("rope_theta", 10000.0))
            if "partial_rotary_factor" in rope:
                settings["partial_rotary_factor"] = settings["rotary_pct"] = rope.pop("partial_rotary_factor")
            is_scaled = rope.get("rope_type", "default") != "default" or "mrope_section" in rope
            settings["rope_scaling"] = rope if is_scaled else None
        if settings.get("model_type") == "gemma" and settings.get("hidden_act") == "gelu":
            settings["hidden_act"] = "gelu_pytorch_tanh"
    return settings


def dtype_argument(dtype: Any) -> dict[str, Any]:
    return {"torch_dtype" if is_version_4() else "dtype": dtype}


def loading_arguments(dtype: Any, attention: str | None) -> dict[str, Any]:
    """With no `attention`, transformers takes SDPA where the model has it."""
    # Version 5's default route through the experts refuses widths that are not multiples of 8.
    experts = {} if is_version_4() else {"experts_implementation": "eager"}
    return dtype_argument(dtype) | ({"attn_implementation": attention} if attention else {}) | experts


def lay_out_as_linears(model: Any) -> None:
    """GPT-2's kind holds its weights as [in, out], which a CPU without 16-bit products multiplies ten times slower."""
    from transformers.pytorch_utils import Conv1D

    for module in model.modules():
        if isinstance(module, Conv1D):
            module.weight.data = module.weight.data.T.contiguous().T
