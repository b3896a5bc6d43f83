"""Three routes through the routed experts. Tokens are [N, H]; choices and weights are [N, K]."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor


def _gelu_tanh(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": _gelu_tanh,
    "relu": F.relu,
}


@dataclass(frozen=True)
class ExpertWeights:
    gate: Tensor  # [E, I, H]
    up: Tensor  # [E, I, H]
    down: Tensor  # [E, H, I]
    activation: str

    def projections(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.gate, self.up, self.down


def gathered_experts(x: Tensor, chosen: Tensor, weights: Tensor, experts: ExpertWeights) -> Tensor:
    """Static shapes, reading only the chosen experts: for a few tokens."""
    gate, up, down = (
        F.embedding(chosen, w.flatten(1)).view(*chosen.shape, *w.shape[1:]) for w in experts.projections()
    )
    column = x[:, None, :, None]
    inner = ACTIVATIONS[experts.activation](gate @ column) * (up @ column)  # [N, K, I, 1]
    return ((down @ inner).squeeze(3) * weights[..., None]).sum(1).to(x.dtype)


def dense_experts(x: Tensor, chosen: Tensor, weights: Tensor, experts: ExpertWeights) -> Tensor:
    """Static shapes, every expert on every token: for many tokens inside a graph."""
    shares = weights.new_zeros(x.shape[0], experts.gate.shape[0]).scatter(1, chosen, weights)
    inner = ACTIVATIONS[experts.activation](x @ experts.gate.mT) * (x @ experts.up.mT)  # [E, N, I]
    return ((inner @ experts.down.mT) * shares.T[..., None]).sum(0).to(x.dtype)


def looped_experts(
    x: Tensor, chosen: Tensor, weights: Tensor, experts: ExpertWeights, linear: Callable[..., Tensor]
) -> Tensor:
    """The least arithmetic, at the price of reading the routing back to the host."""
    out = torch.zeros_like(x, dtype=weights.dtype)
    for expert in chosen.unique().tolist():
        tokens, place = torch.where(chosen == expert)
        rows = x[tokens]
        gated = ACTIVATIONS[experts.activation](linear(rows, experts.gate[expert]))
        result = linear(gated * linear(rows, experts.up[expert]), experts.down[expert])
        out.index_add_(0, tokens, result * weights[tokens, place, None])
    return out.to(x.dtype)
