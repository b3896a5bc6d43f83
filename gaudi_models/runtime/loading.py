"""From a checkpoint to a decoder on its device. A rank reads only its own share of each weight."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

from gaudi_models.base.progress import progress
from gaudi_models.inputs.adapters import LORA, PREFIX, Adapter
from gaudi_models.runtime.adapters.lora import LoraCheckpoint
from gaudi_models.runtime.adapters.prefix import attach_prefix
from gaudi_models.runtime.backends.base import Backend
from gaudi_models.runtime.layers.attention import Attention
from gaudi_models.runtime.models import naming_other_engines
from gaudi_models.runtime.models.checkpoint import DecoderCheckpoint
from gaudi_models.runtime.models.decoder import Decoder
from gaudi_models.runtime.parallel.group import RankGroup
from gaudi_models.runtime.parallel.plan import shard
from gaudi_models.runtime.quant.base import held_tensors
from gaudi_models.runtime.quant.passes import choose_pass, require_known_format
from gaudi_models.runtime.weights import WeightReader, stored_name

# Returns this rank's share of a weight, from its stored name, its unloaded tensor and a dtype.
_Read = Callable[[str, Tensor, torch.dtype], Tensor]


@naming_other_engines()
def load_decoder(
    checkpoint: DecoderCheckpoint, backend: Backend, group: RankGroup, see: Callable[[str, Tensor], None] | None = None
) -> Decoder:
    """`see` gets each weight once it is on the device. Quantising happens on the way, one module at a time."""
    require_known_format(checkpoint)
    checkpoint.require_places()
    options = backend.options
    adapter = Adapter(Path(options.adapter)) if options.adapter else None
    if adapter and adapter.kind == LORA:
        checkpoint = LoraCheckpoint(checkpoint, adapter)
    model = Decoder(checkpoint.config)
    reader = WeightReader(checkpoint, shard(model, group))
    quantizing = choose_pass(reader, backend, group)
    quiet = group.rank > 0 or bool(see)
    for name, module in progress(list(model.named_modules()), "Loading weights", quiet):
        if quantizing and (replacement := quantizing.replace(stored_name(name), module)):
            model.set_submodule(name, replacement)
            loaded = held_tensors(replacement)
        elif module is model.lm_head and reader.head_is_tied(module.weight):
            module.weight, loaded = model.embed_tokens.weight, {}
        else:
            loaded = _load_own_weights(name, module, (quantizing or reader).read, backend)
        for attribute, tensor in loaded.items() if see else ():
            see(f"{name}.{attribute}", tensor)  # type: ignore[misc]
    if adapter and adapter.kind == PREFIX:
        attach_prefix(model, adapter, backend, group)
    if checkpoint.config.fused_qkv and not (options.fp8 or checkpoint.quantization):  # Each has its own scales there.
        for block in model.attention_blocks:
            if isinstance(block, Attention) and not block.fused_widths:
                block.fuse_qkv()
    backend.flush()
    return model.eval()


def _load_own_weights(name: str, module: nn.Module, read: _Read, backend: Backend) -> dict[str, Tensor]:
    for attribute, unloaded in list(module.named_parameters(recurse=False)):
        tensor = read(stored_name(f"{name}.{attribute}"), unloaded, backend.dtype).contiguous()
        setattr(module, attribute, nn.Parameter(tensor.to(backend.device), False))
    for attribute, buffer in list(module.named_buffers(recurse=False)):  # They stay in fp32.
        tensor = read(stored_name(f"{name}.{attribute}"), buffer, torch.float32) if buffer.is_meta else buffer
        setattr(module, attribute, tensor.to(backend.device))
    return dict(module.named_parameters(recurse=False))
