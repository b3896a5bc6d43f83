"""The pass for a pre-quantised checkpoint: each rank reads its share of a weight, and packs it for its device."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gaudi_models.runtime.backends.base import Backend, Packed
from gaudi_models.runtime.layers.basic import Linear
from gaudi_models.runtime.layers.experts import PROJECTIONS, RoutedExperts
from gaudi_models.runtime.models.placement import codes_of
from gaudi_models.runtime.parallel.plan import Share
from gaudi_models.runtime.quant.base import ListedExperts, QuantizingPass
from gaudi_models.runtime.quant.formats import read_codes
from gaudi_models.runtime.quant.formats.stored import StoredLinear

_BLOCK_SIZES = (256, 128, 64, 32, 16, 8)
_BITS_A_BLOCK = 32  # for its zero and scale, for each output


class PackedLinear(nn.Module):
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


class PackedPass(QuantizingPass):
    """Any linear may be packed or plain, down to one projection of one expert."""

    def replace(self, name: str, module: nn.Module) -> nn.Module | None:
        if isinstance(module, RoutedExperts):
            paths = (f"{name}.{expert}.{each}" for expert in range(len(module.gate_proj)) for each in PROJECTIONS)
            if any(map(self._is_packed, paths)):
                return ListedExperts(module.activation, *(self._experts(name, module, each) for each in PROJECTIONS))
        elif isinstance(module, Linear) and not module.stays_plain and self._is_packed(name):
            share = self.reader.share_of(module.weight)
            return self._linear(name, module.weight.shape, share, self.bias_of(name, module))
        return None

    def read(self, name: str, unloaded: Tensor, dtype: torch.dtype) -> Tensor:
        if not self._is_packed(linear := name.removesuffix(".weight")):
            return super().read(name, unloaded, dtype)
        stored = StoredLinear(self.reader.checkpoint, linear, unloaded.shape, self.reader.share_of(unloaded))
        return read_codes(stored).dequantized().to(dtype)

    def _is_packed(self, linear: str) -> bool:
        return bool(codes_of(self.reader.checkpoint, linear))

    def _experts(self, name: str, experts: RoutedExperts, projection: str) -> list[nn.Module]:
        stacked = getattr(experts, projection)
        share, biases = self.reader.share_of(stacked).of_one_expert(), self.biases_of(name, experts, projection)
        return [
            self._linear(f"{name}.{expert}.{projection}", stacked.shape[1:], share, bias)
            for expert, bias in enumerate(biases)
        ]

    def _linear(self, name: str, shape: torch.Size, share: Share, bias: Tensor | None) -> nn.Module:
        backend = self.backend
        if not self._is_packed(name):
            return Linear.of(
                self.reader.read_share(f"{name}.weight", shape, share, backend.dtype).to(backend.device), bias
            )
        found = read_codes(StoredLinear(self.reader.checkpoint, name, shape, share))
        codes, groups = found.weight.codes, found.groups
        is_one_block = found.weight.is_fp8 and groups.min() == groups.max()  # No kernel asks for a size there.
        order, owners = (None, groups[:1]) if is_one_block else arrange(groups, found.weight.bits)
        if order is not None:
            codes, order = F.pad(codes, (0, 0, 0, 1))[order], order.int().to(backend.device)
        return PackedLinear(backend.pack(found.of_blocks(owners, codes)), order, codes.shape[1], bias)


def arrange(groups: Tensor, bits: int) -> tuple[Tensor | None, Tensor]:
    """Kernels want equal blocks of consecutive inputs, which neither act-order nor a rank's share gives.

    So inputs are sorted by group, and each group is filled up to whole blocks, of the size that takes least memory.
    Returns `PackedLinear.order`, or None if the inputs serve as they are, and the group of each block.
    """
    present, sizes = groups.unique(return_counts=True)
    block = min(_BLOCK_SIZES, key=lambda each: int((-(-sizes // each)).sum()) * (each * bits + _BITS_A_BLOCK))
    blocks = -(-sizes // block)
    filler = blocks * block - sizes
    places = torch.arange(len(groups)) + (filler.cumsum(0) - filler).repeat_interleave(sizes)
    order = torch.full((int(blocks.sum()) * block,), len(groups)).index_put_((places,), groups.argsort(stable=True))
    return None if order.equal(torch.arange(len(groups))) else order, present.repeat_interleave(blocks)
