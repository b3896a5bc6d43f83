"""The blocks that choose some experts for each token."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from gaudi_models.runtime.backends.base import Backend
from gaudi_models.runtime.layers.basic import Combine, PlainLinear, whole_already
from gaudi_models.runtime.layers.experts import ClampedExperts, RoutedExperts
from gaudi_models.runtime.layers.mlp import GatedMLP
from gaudi_models.runtime.models.config import Clamp, Grouping, ModelConfig, MoeConfig


class Router(PlainLinear):
    def forward(self, x: Tensor, backend: Backend) -> Tensor:
        # In fp32: rounded logits would add ties, and a tie decides which expert runs.
        return backend.linear(x.float(), self.weight.float(), None if self.bias is None else self.bias.float())


class ExpertBlock(nn.Module, ABC):
    experts: RoutedExperts

    def __init__(self, moe: MoeConfig) -> None:
        super().__init__()
        self.experts_per_token, self.normalize_weights = moe.experts_per_token, moe.normalize_weights
        self.jitter = moe.jitter
        self.combine: Combine = whole_already

    def forward(self, x: Tensor, backend: Backend) -> Tensor:
        if self.training and self.jitter:
            x = x * torch.empty_like(x).uniform_(1 - self.jitter, 1 + self.jitter)
        tokens = x.flatten(0, 1)  # [N, H]
        chosen, weights = self.route(tokens, backend)
        out = self._with_shared(self.experts(tokens, chosen, weights, backend), tokens, backend)
        # Routed and shared experts are both partial sums, so one collective completes the two.
        return self.combine(out).view(x.shape)

    @abstractmethod
    def route(self, tokens: Tensor, backend: Backend) -> tuple[Tensor, Tensor]:
        """Returns each token's experts and their weights, [N, K] each."""

    def _with_shared(self, routed: Tensor, tokens: Tensor, backend: Backend) -> Tensor:
        return routed


class MixtureOfExperts(ExpertBlock):
    def __init__(self, config: ModelConfig, moe: MoeConfig) -> None:
        super().__init__(moe)
        self.gate = Router(config.hidden_size, moe.num_experts)
        self.experts = RoutedExperts(config, moe)
        self.shared_expert = GatedMLP(config, moe.shared_expert_size) if moe.shared_expert_size else None
        if moe.shared_expert_size:
            self.shared_expert_gate = PlainLinear(config.hidden_size, 1)

    def route(self, tokens: Tensor, backend: Backend) -> tuple[Tensor, Tensor]:
        weights, chosen = self.gate(tokens, backend).softmax(-1).topk(self.experts_per_token)
        return chosen, weights / weights.sum(-1, keepdim=True) if self.normalize_weights else weights

    def _with_shared(self, routed: Tensor, tokens: Tensor, backend: Backend) -> Tensor:
        if self.shared_expert is None:
            return routed
        return routed + self.shared_expert(tokens, backend) * self.shared_expert_gate(tokens, backend).sigmoid()


class ClampedMixture(ExpertBlock):
    def __init__(self, config: ModelConfig, moe: MoeConfig, clamp: Clamp) -> None:
        super().__init__(moe)
        self.router = Router(config.hidden_size, moe.num_experts, bias=True)
        self.experts = ClampedExperts(config, moe, clamp)

    def route(self, tokens: Tensor, backend: Backend) -> tuple[Tensor, Tensor]:
        logits, chosen = self.router(tokens, backend).topk(self.experts_per_token)
        return chosen, logits.softmax(-1)


class GroupedMixture(ExpertBlock):
    """A token first chooses some groups of experts, and then its experts from those."""

    def __init__(self, config: ModelConfig, moe: MoeConfig, grouping: Grouping) -> None:
        super().__init__(moe)
        self.grouping = grouping
        self.gate = Router(config.hidden_size, moe.num_experts)
        if grouping.corrected:  # It is a buffer, since no gradient reaches it.
            self.gate.register_buffer("e_score_correction_bias", torch.empty(moe.num_experts, device="meta"))
        self.experts = RoutedExperts(config, moe)
        self.shared_experts = GatedMLP(config, moe.shared_expert_size)

    def route(self, tokens: Tensor, backend: Backend) -> tuple[Tensor, Tensor]:
        logits, grouping = self.gate(tokens, backend), self.grouping
        scores = logits.sigmoid() if grouping.corrected else logits.softmax(-1)
        merits = scores + self.gate.e_score_correction_bias if grouping.corrected else scores
        if grouping.kept < grouping.groups:
            by_group = merits.unflatten(1, (grouping.groups, -1))
            of_groups = by_group.topk(2 if grouping.corrected else 1).values.sum(-1)
            is_dropped = torch.ones_like(of_groups).scatter(1, of_groups.topk(grouping.kept).indices, 0.0) > 0
            merits = by_group.masked_fill(is_dropped[..., None], -torch.inf).flatten(1)
        chosen = merits.topk(self.experts_per_token).indices
        weights = scores.gather(1, chosen)
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20) if self.normalize_weights else weights
        return chosen, weights * grouping.scale

    def _with_shared(self, routed: Tensor, tokens: Tensor, backend: Backend) -> Tensor:
        return routed + self.shared_experts(tokens, backend)
