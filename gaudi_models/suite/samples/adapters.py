"""Seeded adapters in PEFT's format, strong enough to change every token."""

from pathlib import Path

from safetensors.torch import save_file

from gaudi_models.inputs.adapters import CONFIG_FILE, LORA, PREFIX, WEIGHTS_FILE
from gaudi_models.runtime.models.checkpoint import DecoderCheckpoint
from gaudi_models.suite.samples.weights import Weights, draw, save_json

_RANK, _ALPHA, _STRENGTH = 4, 12, 0.3  # the last as a share of the adapted weight
_VIRTUAL_TOKENS = 7
_OF_ATTENTION = ("q_proj", "v_proj", "o_proj", "qkv_proj", "q_b_proj", "kv_b_proj")
_OF_THE_MLP = ("up_proj", "down_proj", "gate_up_proj")


def build_adapter(kind: str, base: DecoderCheckpoint, folder: Path, is_odd: bool = False) -> None:
    """An odd LoRA has DoRA's magnitudes, rsLoRA's scale, and another alpha for one projection."""
    config = base.config
    if kind == "lora":
        linears = {name.split(".")[-2] for name in base.tensor_files}
        targets = [each for each in (*_OF_ATTENTION, *(() if config.moe else _OF_THE_MLP)) if each in linears]
        settings = {"peft_type": LORA, "r": _RANK, "lora_alpha": _ALPHA, "target_modules": targets}
        settings |= {"use_dora": True, "use_rslora": True, "alpha_pattern": {"v_proj": 5}} if is_odd else {}
        weights = _lora_weights(base, targets, is_odd)
    else:
        width = config.num_kv_heads * config.head_dim
        settings = {"peft_type": PREFIX, "num_virtual_tokens": _VIRTUAL_TOKENS, "num_layers": config.num_layers}
        settings |= {"token_dim": width, "num_attention_heads": config.num_kv_heads, "num_transformer_submodules": 1}
        weights = {"prompt_embeddings": draw("prefix", _VIRTUAL_TOKENS, 2 * config.num_layers * width)}
    save_json(folder / CONFIG_FILE, settings | {"task_type": "CAUSAL_LM", "inference_mode": True})
    save_file(weights, folder / WEIGHTS_FILE, metadata={"format": "pt"})


def _lora_weights(base: DecoderCheckpoint, targets: list[str], with_magnitudes: bool) -> Weights:
    weights = {}
    for name in base.tensor_files:
        if (module := name.removesuffix(".weight")).rpartition(".")[2] in targets:
            outputs, inputs = base.shape(name)
            size = _STRENGTH * float(f"{base.read(name).float().std():.2g}") * _RANK**0.5 / _ALPHA
            weights[f"base_model.model.{module}.lora_A.weight"] = draw(f"{module} A", _RANK, inputs) * size**0.5
            weights[f"base_model.model.{module}.lora_B.weight"] = draw(f"{module} B", outputs, _RANK) * size**0.5
            if with_magnitudes:
                lengths = base.read(name).float().norm(dim=1) * (1 + draw(f"{module} M", outputs) / 8)
                weights[f"base_model.model.{module}.lora_magnitude_vector"] = lengths
    return weights
