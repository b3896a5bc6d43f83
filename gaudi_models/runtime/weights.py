"""Reading one rank's share of each of the decoder's weights, under whichever name the checkpoint gave it."""

import itertools

import torch
from torch import Tensor, nn

from gaudi_models.errors import CheckpointError
from gaudi_models.runtime.models.checkpoint import DecoderCheckpoint
from gaudi_models.runtime.models.placement import codes_of, of_each_expert
from gaudi_models.runtime.parallel.plan import Share

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def stored_name(name: str) -> str:
    """Of one of the decoder's modules or weights."""
    return name if name.startswith("lm_head") else f"model.{name}"


class WeightReader:
    def __init__(self, checkpoint: DecoderCheckpoint, shares: dict[Tensor, Share]) -> None:
        self.checkpoint, self._shares = checkpoint, shares

    def share_of(self, unloaded: Tensor) -> Share:
        return self._shares.get(unloaded, Share())

    def read(self, name: str, unloaded: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """With no `dtype`, in the stored one."""
        stored, shape, share = self.checkpoint.tensor_files, tuple(unloaded.shape), self.share_of(unloaded)
        if name in (EMBEDDING, HEAD) and name not in stored and self.checkpoint.config.tie_embeddings:
            name = HEAD if HEAD in stored else EMBEDDING
        if not (names := of_each_expert(name, len(unloaded))):
            return self.read_share(name, shape, share, dtype)
        # Filled straight from the file: copies on the way would leave holes in the heap that are never given back.
        parts = (self._view_share(each, shape[1:], share.of_one_expert()) for each in names)
        first = next(parts)
        stacked = first.new_empty(shape[0], *first.shape, dtype=dtype)
        for place, part in zip(stacked, itertools.chain([first], parts), strict=True):
            place.copy_(part)
        return stacked

    def read_share(self, name: str, shape: tuple[int, ...], share: Share, dtype: torch.dtype | None = None) -> Tensor:
        """`shape` is that of the whole tensor."""
        part = self._view_share(name, shape, share)
        return part.new_empty(part.shape, dtype=dtype).copy_(part)

    def head_is_tied(self, head: nn.Parameter) -> bool:
        """As in transformers 5, a stored head that differs from the embedding wins over the config."""
        if not self.checkpoint.config.tie_embeddings or codes_of(self.checkpoint, "lm_head"):
            return False
        if HEAD not in self.checkpoint.tensor_files:
            return True
        return torch.equal(self.read(HEAD, head), self.read(EMBEDDING, head))

    def _view_share(self, name: str, shape: tuple[int, ...], share: Share) -> Tensor:
        folder, tensor = self.checkpoint.folder, self.checkpoint.view(name)
        if not tensor.is_floating_point() or tensor.element_size() < 2:
            raise CheckpointError(f"{folder}: {name} is {tensor.dtype}, and no scales say what its codes stand for")
        if (found := tuple(tensor.shape)) != shape:
            raise CheckpointError(f"{folder}: {name} has shape {list(found)}, but config.json implies {list(shape)}")
        return share.of(tensor)
