"""From a checkpoint to a decoder on its device. A rank reads only its own share of each weight."""

import logging
import re
from collections.abc import Callable

import torch
from torch import Tensor, nn
from tqdm import tqdm

from gaudi_models.backends.base import Backend
from gaudi_models.checkpoint import Checkpoint
from gaudi_models.errors import CheckpointError
from gaudi_models.models.decoder import Decoder
from gaudi_models.parallel.group import RankGroup
from gaudi_models.parallel.plan import Share, shard

logger = logging.getLogger(__name__)

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_STACKED_EXPERTS = re.compile(r"(.*\.experts)\.(gate_proj|up_proj|down_proj)")


def load_decoder(
    checkpoint: Checkpoint, backend: Backend, group: RankGroup, see: Callable[[str, Tensor], None] | None = None
) -> Decoder:
    """`see` gets each weight once it is on the device."""
    model = Decoder(checkpoint.config)
    shares = shard(model, group)
    reader = _WeightReader(checkpoint)
    parameters = dict(model.named_parameters())
    quiet = None if group.rank == 0 and not see else True  # None: only on a terminal
    for name, parameter in tqdm(parameters.items(), "Loading weights", leave=False, disable=quiet):
        share = shares.get(parameter, Share())
        if name == _HEAD and reader.head_is_tied(tuple(parameter.shape), share):
            model.lm_head.weight = model.embed_tokens.weight
            continue
        stored = reader.read(name if name == _HEAD else f"model.{name}", tuple(parameter.shape), share)
        tensor = (stored.zero_() if share.zeroed else stored).to(backend.dtype).contiguous()
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, nn.Parameter(tensor.to(backend.device), False))
        if see:
            see(name, model.get_parameter(name))
    for name, buffer in model.rotary.named_buffers():
        setattr(model.rotary, name, buffer.to(backend.device))
    backend.flush()
    if group.rank == 0 and (unused := reader.unused()):
        logger.warning("%d weights have no place under this config.json, such as %s", len(unused), unused[0])
    return model.eval()


class _WeightReader:
    """Finds each of the decoder's weights under whichever name the checkpoint gave it."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self._used: set[str] = set()

    def read(self, name: str, shape: tuple[int, ...], share: Share) -> Tensor:
        stored = self.checkpoint.tensor_files
        if name == _EMBEDDING and name not in stored and _HEAD in stored and self.checkpoint.config.tie_embeddings:
            name = _HEAD
        if match := _STACKED_EXPERTS.fullmatch(name):
            return self._read_experts(match[1], match[2], shape, share)
        return self._read_part(name, shape, share.dim, share.indices)

    def head_is_tied(self, shape: tuple[int, ...], share: Share) -> bool:
        """As in transformers 5, a stored head that differs from the embedding wins over the config."""
        if not self.checkpoint.config.tie_embeddings:
            return False
        if _HEAD not in self.checkpoint.tensor_files:
            return True
        return torch.equal(self.read(_HEAD, shape, share), self.read(_EMBEDDING, shape, share))

    def unused(self) -> list[str]:
        return sorted(name for name in self.checkpoint.tensor_files.keys() - self._used if "rotary_emb" not in name)

    def _read_experts(self, prefix: str, projection: str, shape: tuple[int, ...], share: Share) -> Tensor:
        if f"{prefix}.gate_up_proj" not in self.checkpoint.tensor_files:  # transformers 4: a module per expert
            names = (f"{prefix}.{expert}.{projection}.weight" for expert in range(shape[0]))
            return torch.stack([self._read_part(name, shape[1:], share.dim - 1, share.indices) for name in names])
        if projection == "down_proj":
            return self._read_part(f"{prefix}.down_proj", shape, share.dim, share.indices)
        experts, width, hidden = shape
        rows = share.indices or range(width)
        if projection == "up_proj":
            rows = range(width + rows.start, width + rows.stop)
        return self._read_part(f"{prefix}.gate_up_proj", (experts, 2 * width, hidden), 1, rows)

    def _read_part(self, name: str, shape: tuple[int, ...], dim: int, indices: range | None) -> Tensor:
        folder = self.checkpoint.folder
        if (found := self.checkpoint.shape(name)) != shape:
            raise CheckpointError(f"{folder}: {name} has shape {list(found)}, but config.json implies {list(shape)}")
        self._used.add(name)
        if indices is None:
            tensor = self.checkpoint.read(name)
        else:
            tensor = self.checkpoint.read(name, (slice(None),) * dim + (slice(indices.start, indices.stop),))
        if not tensor.is_floating_point() or tensor.element_size() < 2:
            raise CheckpointError(f"{folder}: {name} is {tensor.dtype}; quantised weights are not supported")
        return tensor
