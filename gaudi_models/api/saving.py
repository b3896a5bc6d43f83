"""Writing a model as its family's published checkpoints are, which transformers 4 and 5 both load."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch.distributed
from huggingface_hub import save_torch_state_dict
from safetensors import SafetensorError
from torch import Tensor, nn

from gaudi_models.api.destination import GENERATION_CONFIG, Destination
from gaudi_models.base.files import locked, prepare_folder
from gaudi_models.errors import GaudiModelsError, first_line
from gaudi_models.runtime.layers.moe import RoutedExperts
from gaudi_models.runtime.models.checkpoint import DecoderCheckpoint
from gaudi_models.runtime.weights import HEAD


def save(
    model: Any, source: DecoderCheckpoint, generation_config: Any, folder: Path, max_shard_size: int | str
) -> None:
    """The files are moved into `folder` only once all are written. A `generation_config` replaces any other."""
    weights = {source.config.own_name(name): tensor for name, tensor in _as_published(model)}
    if torch.distributed.is_initialized() and torch.distributed.get_rank() > 0:
        return
    dtype = str(model.dtype).removeprefix("torch.")
    settings = source.settings | {"torch_dtype": dtype, "tie_word_embeddings": HEAD not in weights}
    settings |= {"dtype": dtype} if "dtype" in settings else {}
    prepare_folder(folder)
    try:
        with locked(folder / "config.json"), tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as name:
            new, destination = Path(name), Destination(folder, settings)
            save_torch_state_dict(weights, new, max_shard_size=max_shard_size, metadata={"format": "pt"})
            (new / "config.json").write_text(json.dumps(settings, indent=2, sort_keys=True) + "\n")
            for path in destination.files_to_copy(source.plain_folder):
                shutil.copyfile(path, new / path.name)
            if generation_config is not None:
                generation_config.to_json_file(new / GENERATION_CONFIG)
            destination.take(new)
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
