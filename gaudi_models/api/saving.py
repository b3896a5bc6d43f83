"""Writing a model as its family's published checkpoints are, which transformers 4 and 5 both load."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch.distributed
from huggingface_hub import save_torch_state_dict
from safetensors import SafetensorError
from torch import Tensor, nn

from gaudi_models.checkpoint import Checkpoint
from gaudi_models.errors import GaudiModelsError, first_line
from gaudi_models.files import prepare_folder
from gaudi_models.layers.moe import RoutedExperts
from gaudi_models.weights import HEAD

_COPIED = ("*token*", "vocab.json", "merges.txt", "*.jinja", "generation_config.json")


def save(model: Any, source: Checkpoint, generation_config: Any, folder: Path, max_shard_size: int | str) -> None:
    """The files are moved into `folder` only once all are written."""
    weights = {source.config.own_name(name): tensor for name, tensor in _as_published(model)}
    if torch.distributed.is_initialized() and torch.distributed.get_rank() > 0:
        return
    dtype = str(model.dtype).removeprefix("torch.")
    settings = source.settings | {"torch_dtype": dtype, "tie_word_embeddings": HEAD not in weights}
    settings |= {"dtype": dtype} if "dtype" in settings else {}
    prepare_folder(folder)
    try:
        with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as name:
            new = Path(name)
            save_torch_state_dict(weights, new, max_shard_size=max_shard_size, metadata={"format": "pt"})
            (new / "config.json").write_text(json.dumps(settings, indent=2, sort_keys=True) + "\n")
            for path in (path for pattern in _COPIED for path in source.plain_folder.glob(pattern) if path.is_file()):
                shutil.copyfile(path, new / path.name)
            if generation_config is not None:
                generation_config.to_json_file(new / "generation_config.json")
            outdated = {path.name for path in folder.glob("model*.safetensors*")} - set(os.listdir(new))
            for path in list(new.iterdir()):
                path.replace(folder / path.name)
            for each in outdated:  # a loader would prefer them, or mix them in
                (folder / each).unlink()
    except (OSError, SafetensorError) as error:
        raise GaudiModelsError(f"cannot save the model in {folder}: {first_line(error)}") from error


def _as_published(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for name, parameter in model.named_parameters():
        path, _, last = name.rpartition(".")
        tensor = _whole(parameter)
        if isinstance(model.get_submodule(path), RoutedExperts):
            yield from ((f"{path}.{expert}.{last}.weight", each.clone()) for expert, each in enumerate(tensor))
        elif path.endswith(".qkv_proj"):
            block: Any = model.get_submodule(path.removesuffix(".qkv_proj"))
            parts = zip("qkv", tensor.split(block.fused_widths), strict=True)
            yield from ((name.replace("qkv_proj", f"{letter}_proj"), part.clone()) for letter, part in parts)
        else:
            yield name, tensor


def _whole(parameter: nn.Parameter) -> Tensor:
    """On the host, and in memory of its own: ZeRO keeps all weights in one buffer, or each rank only a part."""
    if not hasattr(parameter, "ds_id"):
        return parameter.detach().to("cpu", copy=True)
    import deepspeed

    with deepspeed.zero.GatheredParameters([parameter]):
        return parameter.detach().to("cpu", copy=True)
