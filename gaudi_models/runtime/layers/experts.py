"""The routed experts of one layer."""

from torch import Tensor, nn

from gaudi_models.runtime.backends.base import Backend
from gaudi_models.runtime.backends.experts import Activation, ExpertWeights
from gaudi_models.runtime.layers.basic import unloaded
from gaudi_models.runtime.models.config import Clamp, ModelConfig, MoeConfig

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


class RoutedExperts(nn.Module):
    """Each projection of all experts in one tensor, so that routing is an index and not a branch."""

    def __init__(self, config: ModelConfig, moe: MoeConfig) -> None:
        super().__init__()
        self.activation: Activation = config.activation
        self.gate_proj = unloaded(moe.num_experts, moe.expert_size, config.hidden_size)
        self.up_proj = unloaded(moe.num_experts, moe.expert_size, config.hidden_size)
        self.down_proj = unloaded(moe.num_experts, config.hidden_size, moe.expert_size)

    def weights(self) -> ExpertWeights:
        return ExpertWeights(self.gate_proj, self.up_proj, self.down_proj, self.activation)

    def forward(self, tokens: Tensor, chosen: Tensor, weights: Tensor, backend: Backend) -> Tensor:
        return backend.experts(tokens, chosen, weights, self.weights())


class ClampedExperts(RoutedExperts):
    """Each projection has a bias, and the activation has limits."""

    def __init__(self, config: ModelConfig, moe: MoeConfig, clamp: Clamp) -> None:
        super().__init__(config, moe)
        self.activation = clamp
        self.gate_proj_bias = unloaded(moe.num_experts, moe.expert_size)
        self.up_proj_bias = unloaded(moe.num_experts, moe.expert_size)
        self.down_proj_bias = unloaded(moe.num_experts, config.hidden_size)

    def weights(self) -> ExpertWeights:
        biases = self.gate_proj_bias, self.up_proj_bias, self.down_proj_bias
        return ExpertWeights(self.gate_proj, self.up_proj, self.down_proj, self.activation, biases)
