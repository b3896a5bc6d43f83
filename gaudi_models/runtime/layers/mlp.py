from torch import Tensor, nn

from gaudi_models.runtime.backends.base import Backend
from gaudi_models.runtime.backends.experts import gated
from gaudi_models.runtime.layers.basic import Combine, Linear, whole_already
from gaudi_models.runtime.models.config import ModelConfig


class GatedMLP(nn.Module):
    def __init__(self, config: ModelConfig, width: int) -> None:
        super().__init__()
        self.activation = config.activation
        self.gate_proj = Linear(config.hidden_size, width, config.mlp_bias)
        self.up_proj = Linear(config.hidden_size, width, config.mlp_bias)
        self.down_proj = Linear(width, config.hidden_size, config.mlp_bias)
        self.combine: Combine = whole_already

    def forward(self, x: Tensor, backend: Backend) -> Tensor:
        inner = gated(self.activation, self.gate_proj(x, backend), self.up_proj(x, backend))
        return self.combine(self.down_proj(inner, backend))


class FusedMLP(nn.Module):
    """One matmul gives the gate, and then what it gates."""

    def __init__(self, config: ModelConfig, width: int) -> None:
        super().__init__()
        self.activation = config.activation
        self.gate_up_proj = Linear(config.hidden_size, 2 * width, config.mlp_bias)
        self.down_proj = Linear(width, config.hidden_size, config.mlp_bias)
        self.combine: Combine = whole_already

    def forward(self, x: Tensor, backend: Backend) -> Tensor:
        gate, up = self.gate_up_proj(x, backend).chunk(2, -1)
        return self.combine(self.down_proj(gated(self.activation, gate, up), backend))
