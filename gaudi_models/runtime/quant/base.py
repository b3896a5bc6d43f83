"""What the passes for FP8 and for pre-quantised checkpoints share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from gaudi_models.runtime.backends.base import Backend
from gaudi_models.runtime.backends.experts import Activation, gated
from gaudi_models.runtime.layers.basic import Linear
from gaudi_models.runtime.layers.experts import RoutedExperts
from gaudi_models.runtime.weights import WeightReader


class QuantizingPass(ABC):
    def __init__(self, reader: WeightReader, backend: Backend) -> None:
        self.reader, self.backend = reader, backend

    @abstractmethod
    def replace(self, name: str, module: nn.Module) -> nn.Module | None:
        """The loaded module that takes this unloaded one's place, if any. `name` is the checkpoint's."""

    def read(self, name: str, unloaded: Tensor, dtype: torch.dtype) -> Tensor:
        """Returns this rank's share of a weight whose module was not replaced."""
        return self.reader.read(name, unloaded, dtype)

    def biases_of(self, name: str, experts: RoutedExperts, projection: str) -> Sequence[Tensor | None]:
        """One for each expert."""
        if (stacked := getattr(experts, f"{projection}_bias", None)) is None:
            return [None] * len(experts.gate_proj)
        biases = self.reader.read(f"{name}.{projection}_bias", stacked, self.backend.dtype)
        return [each.clone().to(self.backend.device) for each in biases]

    def bias_of(self, name: str, linear: Linear) -> Tensor | None:
        if linear.bias is None:
            return None
        return self.reader.read(f"{name}.bias", linear.bias).to(self.backend.dtype).to(self.backend.device)


class ListedExperts(nn.Module):
    """Routed experts as a linear for each projection of each."""

    def __init__(
        self, activation: Activation, gate: Sequence[nn.Module], up: Sequence[nn.Module], down: Sequence[nn.Module]
    ):
        super().__init__()
        self.activation = activation
        self.gate_proj, self.up_proj, self.down_proj = nn.ModuleList(gate), nn.ModuleList(up), nn.ModuleList(down)

    def forward(self, tokens: Tensor, chosen: Tensor, weights: Tensor, backend: Backend) -> Tensor:
        return backend.unrecorded(lambda: self._mix(tokens, chosen, weights, backend))

    def _mix(self, tokens: Tensor, chosen: Tensor, weights: Tensor, backend: Backend) -> Tensor:
        out = torch.zeros_like(tokens, dtype=weights.dtype)
        if backend.needs_static_shapes():  # every expert on every token
            shares = weights.new_zeros(len(tokens), len(self.gate_proj)).scatter(1, chosen, weights)
            for expert, share in enumerate(shares[..., None].unbind(1)):
                # Zeros for the tokens that did not choose it: an overflow times a share of zero would be NaN.
                out = out + self._run(expert, tokens * (share > 0), backend) * share
        else:
            for expert in chosen.unique().tolist():
                rows, place = torch.where(chosen == expert)
                out.index_add_(0, rows, self._run(expert, tokens[rows], backend) * weights[rows, place, None])
        return out.to(tokens.dtype)

    def _run(self, expert: int, x: Tensor, backend: Backend) -> Tensor:
        inner = gated(self.activation, self.gate_proj[expert](x, backend), self.up_proj[expert](x, backend))
        return self.down_proj[expert](inner, backend)


def held_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Everything that a module keeps on the device, by name."""
    held: dict[str, Tensor] = dict(module.named_parameters()) | dict(module.named_buffers())
    for name, each in module.named_modules():
        if packed := getattr(each, "packed", None):
            held |= {f"{name}.{part}".lstrip("."): tensor for part, tensor in packed.tensors().items()}
    return held
