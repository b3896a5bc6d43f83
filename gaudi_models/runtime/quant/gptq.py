"""The GPTQ pass: each rank unpacks its share of a weight, and packs it again as its device wants it."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gaudi_models.errors import CheckpointError
from gaudi_models.inputs.gptq_format import GptqFormat, layer_bits, layer_groups
from gaudi_models.runtime.backends.base import Backend, Packed
from gaudi_models.runtime.backends.packed import Codes
from gaudi_models.runtime.layers.basic import Linear
from gaudi_models.runtime.layers.moe import RoutedExperts
from gaudi_models.runtime.parallel.plan import Share
from gaudi_models.runtime.quant.base import PROJECTIONS, ListedExperts, QuantizingPass
from gaudi_models.runtime.weights import WeightReader

_BLOCK_SIZES = (256, 128, 64, 32, 16, 8)
_BITS_A_BLOCK = 32  # for its zero and scale, for each output


class GptqLinear(nn.Module):
    order: Tensor | None  # which input each row of the weight takes; one past the last stands for zero
    bias: Tensor | None

    def __init__(self, packed: Packed, order: Tensor | None, outputs: int, bias: Tensor | None) -> None:
        super().__init__()
        self.packed, self.outputs = packed, outputs
        self.register_buffer("order", order)
        self.register_buffer("bias", bias)

    def forward(self, x: Tensor, backend: Backend) -> Tensor:
        x = x if self.order is None else F.pad(x, (0, 1)).index_select(-1, self.order)
        out = backend.packed_linear(x, self.packed)[..., : self.outputs]
        return out.contiguous() if self.bias is None else out + self.bias


class GptqPass(QuantizingPass):
    def __init__(self, reader: WeightReader, backend: Backend, stored_as: GptqFormat) -> None:
        super().__init__(reader, backend)
        self._checkpoint, self._stored_as = reader.checkpoint, stored_as

    def replace(self, name: str, module: nn.Module) -> nn.Module | None:
        if isinstance(module, RoutedExperts) and self._has(f"{name}.0.gate_proj.qweight"):
            return ListedExperts(module.activation, *(self._experts(name, module, each) for each in PROJECTIONS))
        if not (isinstance(module, Linear) and self._has(f"{name}.qweight")):
            return None
        if name.endswith(".gate"):
            raise CheckpointError(f"{self._checkpoint.folder}: the router {name} is quantised, which is not supported")
        return self._linear(name, module.weight.shape, self.reader.share_of(module.weight), self.bias_of(name, module))

    def _has(self, name: str) -> bool:
        return name in self._checkpoint.tensor_files

    def _experts(self, name: str, experts: RoutedExperts, projection: str) -> list[GptqLinear]:
        stacked = getattr(experts, projection)
        share = self.reader.share_of(stacked)
        share = Share(share.dim - 1, share.indices)
        return [self._linear(f"{name}.{i}.{projection}", stacked.shape[1:], share, None) for i in range(len(stacked))]

    def _linear(self, name: str, shape: torch.Size, share: Share, bias: Tensor | None) -> GptqLinear:
        folder, read = self._checkpoint.folder, self.reader.read_as_stored
        bits, width = layer_bits(self._checkpoint, name)
        if (found := (self._checkpoint.shape(f"{name}.scales")[1], width)) != tuple(shape):
            raise CheckpointError(f"{folder}: {name} has shape {list(found)}, but config.json implies {list(shape)}")
        outputs, inputs = (
            slice(share.indices.start, share.indices.stop) if share.indices and share.dim == dim else slice(0, size)
            for dim, size in enumerate(shape)
        )
        per_word = 32 // bits
        first_word = inputs.start // per_word
        words = self._words(f"{name}.qweight", (slice(first_word, -(-inputs.stop // per_word)), outputs))
        codes = _unpacked(words.T, bits).T[inputs.start % per_word :][: inputs.stop - inputs.start]
        stored = _unpacked(self._words(f"{name}.qzeros"), bits)
        stored = _without_borrows(stored, bits) if self._stored_as.by_word else stored
        zeros = zero_points(stored[:, outputs], bits, self._stored_as.version)
        scales = read(f"{name}.scales", (slice(None), outputs)).float()
        order, owners = arrange(layer_groups(self._checkpoint, name, width)[inputs], bits)
        if order is not None:
            codes, order = F.pad(codes, (0, 0, 0, 1))[order], order.int().to(self.backend.device)
        packed = self.backend.pack(Codes(codes, zeros[owners], scales[owners], bits))
        return GptqLinear(packed, order, outputs.stop - outputs.start, bias)

    def _words(self, name: str, index: tuple[slice, ...] = (slice(None),)) -> Tensor:
        words = self.reader.read_as_stored(name, index)
        if words.dtype != torch.int32:
            raise CheckpointError(f"{self._checkpoint.folder}: {name} is {words.dtype}, and GPTQ packs into int32")
        return words


def _unpacked(words: Tensor, bits: int) -> Tensor:
    """uint8, along the last axis."""
    octets = words.clone(memory_format=torch.contiguous_format).flatten().view(torch.uint8).view(len(words), -1)
    return octets if bits == 8 else torch.stack([octets & 15, octets >> 4], -1).flatten(1)


def _without_borrows(stored: Tensor, bits: int) -> Tensor:
    """Gives each zero-point [groups, out] back the one that its lower neighbour in the word borrowed."""
    fields = stored.int().unflatten(1, (-1, 32 // bits))
    for place in range(1, fields.shape[2]):
        fields[..., place] += fields[..., place - 1] >= 2**bits - 1
    return (fields.flatten(1) % 2**bits).to(torch.uint8)


def zero_points(stored: Tensor, bits: int, version: int) -> Tensor:
    """Version 1 stores one less, so a zero-point of 0 is there as the largest code."""
    return stored if version == 2 else (stored + 1) & (2**bits - 1)


def arrange(groups: Tensor, bits: int) -> tuple[Tensor | None, Tensor]:
    """Kernels want equal blocks of consecutive inputs, which neither act-order nor a rank's share gives.

    So inputs are sorted by group, and each group is filled up to whole blocks, of the size that takes least memory.
    Returns `GptqLinear.order`, or None if the inputs serve as they are, and the group of each block.
    """
    present, sizes = groups.unique(return_counts=True)
    block = min(_BLOCK_SIZES, key=lambda each: int((-(-sizes // each)).sum()) * (each * bits + _BITS_A_BLOCK))
    blocks = -(-sizes // block)
    filler = blocks * block - sizes
    places = torch.arange(len(groups)) + (filler.cumsum(0) - filler).repeat_interleave(sizes)
    order = torch.full((int(blocks.sum()) * block,), len(groups)).index_put_((places,), groups.argsort(stable=True))
    return None if order.equal(torch.arange(len(groups))) else order, present.repeat_interleave(blocks)
