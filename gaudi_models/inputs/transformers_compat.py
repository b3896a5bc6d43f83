"""Handing a checkpoint to transformers 4 and 5 alike."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gaudi_models.inputs.checkpoint import Checkpoint


def is_version_4() -> bool:
    import transformers

    return transformers.__version__.startswith("4.")


def transformers_config(checkpoint: "Checkpoint") -> Any:
    from transformers import AutoConfig

    settings = checkpoint.settings
    settings.pop("quantization_config", None)  # the reference dequantises by itself
    if (settings.get("pad_token_id") or 0) < 0:  # as in the first Llama conversions
        settings["pad_token_id"] = None
    if is_version_4():
        # Version 4 would silently ignore version 5's rope settings, and take Gemma's old "gelu" literally.
        if rope := dict(settings.pop("rope_parameters", None) or {}):
            settings["rope_theta"] = rope.pop("rope_theta", settings.get("rope_theta", 10000.0))
            settings["rope_scaling"] = rope if rope.get("rope_type", "default") != "default" else None
        if settings["model_type"] == "gemma" and settings.get("hidden_act") == "gelu":
            settings["hidden_act"] = "gelu_pytorch_tanh"
    return AutoConfig.for_model(**settings)


def dtype_argument(dtype: Any) -> dict[str, Any]:
    return {"torch_dtype" if is_version_4() else "dtype": dtype}


def loading_arguments(dtype: Any, attention: str) -> dict[str, Any]:
    # Version 5's default route through the experts refuses widths that are not multiples of 8.
    experts = {} if is_version_4() else {"experts_implementation": "eager"}
    return dtype_argument(dtype) | {"attn_implementation": attention} | experts
