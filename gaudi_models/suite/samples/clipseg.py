"""CLIPSeg with seeded random weights: tiny, or in the shape of CIDAS/clipseg-rd64-refined."""

from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import pre_tokenizers
from torch import Tensor

from gaudi_models.suite.samples.weights import draw, save_json

_START, _END = "<|startoftext|>", "<|endoftext|>"
_BYTES = sorted(pre_tokenizers.ByteLevel.alphabet())
_VOCABULARY = [*_BYTES, *(f"{symbol}</w>" for symbol in _BYTES), _START, _END]
_SMALL_TOWER = {"hidden_size": 48, "intermediate_size": 80, "num_attention_heads": 4}
_SHAPES: dict[str, dict[str, Any]] = {
    "tiny": {
        "text_config": _SMALL_TOWER | {"num_hidden_layers": 2},
        "vision_config": _SMALL_TOWER | {"num_hidden_layers": 4, "patch_size": 16, "image_size": 64},
        "extract_layers": [0, 1, 2],
        "projection_dim": 24,
        "reduce_dim": 16,
        "decoder_intermediate_size": 40,
    },
    "small": {"text_config": {}, "vision_config": {"patch_size": 16}},  # the rest are transformers' defaults
}
_PICTURE_SIDES = {"tiny": 96, "small": 352}  # not what the positions were made for, as in the published model


def build_clipseg(tier: str, folder: Path) -> None:
    end, shapes = len(_VOCABULARY) - 1, _SHAPES[tier]
    tokens = {"vocab_size": end + 1, "bos_token_id": end - 1, "eos_token_id": end, "pad_token_id": end}
    settings = shapes | {"text_config": shapes["text_config"] | tokens, "use_complex_transposed_convolution": True}
    with torch.device("meta"):
        model = transformers.CLIPSegForImageSegmentation(transformers.CLIPSegConfig(**settings))
    weights = {name: _weight(name, tuple(each.shape)).bfloat16() for name, each in model.named_parameters()}
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    save_json(folder / "config.json", settings | {"model_type": "clipseg", "architectures": [type(model).__name__]})
    save_json(folder / "vocab.json", {symbol: index for index, symbol in enumerate(_VOCABULARY)})
    (folder / "merges.txt").write_text("#version: 0.2\n")
    save_json(folder / "tokenizer_config.json", {"tokenizer_class": "CLIPTokenizer", "model_max_length": 77})
    size = dict.fromkeys(("height", "width"), _PICTURE_SIDES[tier])
    save_json(folder / "preprocessor_config.json", {"image_processor_type": "ViTImageProcessor", "size": size})


def _weight(name: str, shape: tuple[int, ...]) -> Tensor:
    """Each layer keeps its input's size, so that the logits spread to both sides of a mask's edge."""
    values = draw(f"clipseg {name}", *shape or (1,)).view(shape)
    if len(shape) < 2:
        return 1 + values / 4 if name.endswith(".weight") else values / 16
    upsamples = "transposed_convolution" in name and not name.endswith(".0.weight")
    return values / (shape[0] if upsamples else values[0].numel()) ** 0.5
