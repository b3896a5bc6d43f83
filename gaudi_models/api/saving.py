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
from gaudi_models.inputs.text import tokenizer_folder
from gaudi_models.runtime.models.checkpoint import DecoderCheckpoint
from gaudi_models.runtime.models.config import ModelConfig
from gaudi_models.runtime.models.placement import of_each_expert
from gaudi_models.runtime.models.published import as_published
from gaudi_models.runtime.weights import HEAD


def save(
    model: Any, source: DecoderCheckpoint, adapter: str, generation_config: Any, folder: Path, max_shard_size: int | str
) -> None:
    """The files are moved into `folder` only once all are written. A `generation_config` replaces any other."""
    config = model.model.config
    weights = dict(_by_usual_names(model, config))
    if torch.distributed.is_initialized() and torch.distributed.get_rank() > 0:
        return
    dtype = str(model.dtype).removeprefix("torch.")
    settings: dict[str, Any] = source.settings | {"torch_dtype": dtype, "tie_word_embeddings": HEAD not in weights}
    settings |= {"dtype": dtype} if "dtype" in settings else {}
    text = settings.setdefault("text_config", {}) if config.text_prefix else settings
    text |= {"vocab_size": config.vocab_size, "tie_word_embeddings": HEAD not in weights}
    weights = as_published(config, weights) | {name: source.read(name) for name in source.unused_names}
    prepare_folder(folder)
    try:
        with locked(folder / "config.json"), tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as name:
            new, destination = Path(name), Destination(folder, settings)
            save_torch_state_dict(weights, new, max_shard_size=max_shard_size, metadata={"format": "pt"})
            (new / "config.json").write_text(json.dumps(settings, indent=2, sort_keys=True) + "\n")
            for path in destination.files_to_copy(source.plain_folder, tokenizer_folder(source, adapter)):
                shutil.copyfile(path, new / path.name)
            if generation_config is not None:
                generation_config.to_json_file(new / GENERATION_CONFIG)
            destination.take(new)
    except (OSError, SafetensorError) as error:
        raise GaudiModelsError(f"cannot save the model in {folder}: {first_line(error)}") from error


def _by_usual_names(model: nn.Module, config: ModelConfig) -> Iterator[tuple[str, Tensor]]:
    stored = model.state_dict().keys()
    buffers = ((name, buffer) for name, buffer in model.named_buffers() if name in stored)
    for name, parameter in (*model.named_parameters(), *buffers):
        path, tensor = name.rpartition(".")[0], _whole(parameter)
        if names := of_each_expert(name, len(tensor)):
            yield from zip(names, map(Tensor.clone, tensor), strict=True)
        elif path.endswith(".qkv_proj") and not config.fused_weights:
            block: Any = model.get_submodule(path.removesuffix(".qkv_proj"))
            parts = zip("qkv", tensor.split(block.fused_widths), strict=True)
            yield from ((name.replace("qkv_proj", f"{letter}_proj"), part.clone()) for letter, part in parts)
        else:
            yield name, tensor


def _whole(parameter: Tensor) -> Tensor:
    """On the host, and in memory of its own: ZeRO keeps all weights in one buffer, or each rank only a part."""
    if not hasattr(parameter, "ds_id"):
        return parameter.detach().to("cpu", copy=True)
    import deepspeed

    with deepspeed.zero.GatheredParameters([parameter]):
        return parameter.detach().to("cpu", copy=True)
