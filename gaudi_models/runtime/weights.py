"""Reading one rank's share of each of the decoder's weights, under whichever name the checkpoint gave it."""

import itertools
import re

import torch
from torch import Tensor, nn

from gaudi_models.errors import CheckpointError
from gaudi_models.runtime.models.checkpoint import DecoderCheckpoint
from gaudi_models.runtime.parallel.plan import Share

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
_STACKED_EXPERTS = re.compile(r"(.*\.experts)\.(gate_proj|up_proj|down_proj)")


def stored_name(name: str) -> str:
    """Of one of the decoder's modules or weights."""
    return name if name.startswith("lm_head") else f"model.{name}"


class WeightReader:
    def __init__(self, checkpoint: DecoderCheckpoint, shares: dict[nn.Parameter, Share]) -> None:
        self.checkpoint, self._shares = checkpoint, shares

    def share_of(self, unloaded: nn.Parameter) -> Share:
        return self._shares.get(unloaded, Share())

    def read(self, name: str, unloaded: nn.Parameter, dtype: torch.dtype | None = None) -> Tensor:
        """With no `dtype`, in the stored one."""
        stored, shape, share = self.checkpoint.tensor_files, tuple(unloaded.shape), self.share_of(unloaded)
        if name in (EMBEDDING, HEAD) and name not in stored and self.checkpoint.config.tie_embeddings:
            name = HEAD if HEAD in stored else EMBEDDING
        if match := _STACKED_EXPERTS.fullmatch(name):
            return self._read_experts(match[1], match[2], shape, share, dtype).to(dtype=dtype)
        tensor = self._view_part(name, shape, share.dim, share.indices).clone().to(dtype=dtype)
        return tensor.zero_() if share.zeroed else tensor

    def read_as_stored(self, name: str, index: tuple[slice, ...] = (slice(None),)) -> Tensor:
        return self.checkpoint.read(name, index)

    def head_is_tied(self, head: nn.Parameter) -> bool:
        """As in transformers 5, a stored head that differs from the embedding wins over the config."""
        if not self.checkpoint.config.tie_embeddings:
            return False
        if HEAD not in self.checkpoint.tensor_files:
            return True
        return torch.equal(self.read(HEAD, head), self.read(EMBEDDING, head))

    def _read_experts(
        self, prefix: str, projection: str, shape: tuple[int, ...], share: Share, dtype: torch.dtype | None
    ) -> Tensor:
        if f"{prefix}.gate_up_proj" not in self.checkpoint.tensor_files:  # transformers 4: a module per expert
            names = (f"{prefix}.{expert}.{projection}.weight" for expert in range(shape[0]))
            parts = (self._view_part(name, shape[1:], share.dim - 1, share.indices) for name in names)
            # Filled straight from the file: copies on the way would leave holes in the heap that are never given back.
            first = next(parts)
            stacked = first.new_empty(shape[0], *first.shape, dtype=dtype)
            for place, part in zip(stacked, itertools.chain([first], parts), strict=True):
                place.copy_(part)
            return stacked
        if projection == "down_proj":
            return self._view_part(f"{prefix}.down_proj", shape, share.dim, share.indices).clone()
        experts, width, hidden = shape
        rows = share.indices or range(width)
        if projection == "up_proj":
            rows = range(width + rows.start, width + rows.stop)
        return self._view_part(f"{prefix}.gate_up_proj", (experts, 2 * width, hidden), 1, rows).clone()

    def _view_part(self, name: str, shape: tuple[int, ...], dim: int, indices: range | None) -> Tensor:
        folder = self.checkpoint.folder
        if (found := self.checkpoint.shape(name)) != shape:
            raise CheckpointError(f"{folder}: {name} has shape {list(found)}, but config.json implies {list(shape)}")
        if indices is None:
            tensor = self.checkpoint.view(name)
        else:
            tensor = self.checkpoint.view(name, (slice(None),) * dim + (slice(indices.start, indices.stop),))
        if not tensor.is_floating_point() or tensor.element_size() < 2:
            raise CheckpointError(f"{folder}: {name} is {tensor.dtype}; of quantised checkpoints, only GPTQ's are read")
        return tensor
