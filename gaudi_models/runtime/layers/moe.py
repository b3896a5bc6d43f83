import torch
from torch import Tensor, nn

from gaudi_models.runtime.backends.base import Backend
from gaudi_models.runtime.backends.experts import ExpertWeights
from gaudi_models.runtime.layers.basic import Combine, Linear, unloaded, whole_already
from gaudi_models.runtime.layers.mlp import GatedMLP
from gaudi_models.runtime.models.config import ModelConfig, MoeConfig


class RoutedExperts(nn.Module):
    """Each projection of all experts in one tensor, so that routing is an index and not a branch."""

    def __init__(self, config: ModelConfig, moe: MoeConfig) -> None:
        super().__init__()
        self.activation = config.activation
        self.gate_proj = unloaded(moe.num_experts, moe.expert_size, config.hidden_size)
        self.up_proj = unloaded(moe.num_experts, moe.expert_size, config.hidden_size)
        self.down_proj = unloaded(moe.num_experts, config.hidden_size, moe.expert_size)

    def forward(self, tokens: Tensor, chosen: Tensor, weights: Tensor, backend: Backend) -> Tensor:
        experts = ExpertWeights(self.gate_proj, self.up_proj, self.down_proj, self.activation)
        return backend.experts(tokens, chosen, weights, experts)


class Router(Linear):
    def forward(self, x: Tensor, backend: Backend) -> Tensor:
        # In fp32: rounded logits would add ties, and a tie decides which expert runs.
        return backend.linear(x.float(), self.weight.float())


class MixtureOfExperts(nn.Module):
    def __init__(self, config: ModelConfig, moe: MoeConfig) -> None:
        super().__init__()
        self.experts_per_token, self.normalize_weights = moe.experts_per_token, moe.normalize_weights
        self.jitter = moe.jitter
        self.gate = Router(config.hidden_size, moe.num_experts)
        self.experts = RoutedExperts(config, moe)
        self.shared_expert = GatedMLP(config, moe.shared_expert_size) if moe.shared_expert_size else None
        if moe.shared_expert_size:
            self.shared_expert_gate = Linear(config.hidden_size, 1)
        self.combine: Combine = whole_already

    def forward(self, x: Tensor, backend: Backend) -> Tensor:
        if self.training and self.jitter:
            x = x * torch.empty_like(x).uniform_(1 - self.jitter, 1 + self.jitter)
        tokens = x.flatten(0, 1)  # [N, H]
        chosen, weights = self.route(tokens, backend)
        out = self.experts(tokens, chosen, weights, backend)
        if self.shared_expert is not None:
            out = out + self.shared_expert(tokens, backend) * self.shared_expert_gate(tokens, backend).sigmoid()
        # Routed and shared experts are both partial sums, so one collective completes the two.
        return self.combine(out).view(x.shape)

    def route(self, tokens: Tensor, backend: Backend) -> tuple[Tensor, Tensor]:
        weights, chosen = self.gate(tokens, backend).softmax(-1).topk(self.experts_per_token)
        return chosen, weights / weights.sum(-1, keepdim=True) if self.normalize_weights else weights
