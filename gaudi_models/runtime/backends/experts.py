"""Four routes through the routed experts. Tokens are [N, H]; choices and weights are [N, K]."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from gaudi_models.runtime.models.config import Clamp

Activation = str | Clamp
# Multiplies rows by one of the stacked projections, and adds its stacked bias.
_Project = Callable[[Tensor, Tensor, Tensor | None], Tensor]


def _gelu_tanh(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": _gelu_tanh,
    "relu": F.relu,
}


def gated(activation: Activation, gate: Tensor, up: Tensor) -> Tensor:
    if isinstance(activation, str):
        return _ACTIVATIONS[activation](gate) * up
    gate, up = gate.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit)
    return gate * (gate * activation.alpha).sigmoid() * (up + 1)


@dataclass(frozen=True)
class ExpertWeights:
    gate: Tensor  # [E, I, H]
    up: Tensor  # [E, I, H]
    down: Tensor  # [E, H, I]
    activation: Activation
    biases: tuple[Tensor | None, Tensor | None, Tensor | None] = (None, None, None)  # [E, out] each

    def projections(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.gate, self.up, self.down

    def inner(self, x: Tensor, project: _Project) -> Tensor:
        return gated(self.activation, project(x, self.gate, self.biases[0]), project(x, self.up, self.biases[1]))

    def run(self, x: Tensor, project: _Project) -> Tensor:
        return project(self.inner(x, project), self.down, self.biases[2])


def by_one_expert(expert: int, linear: Callable[..., Tensor]) -> _Project:
    return lambda rows, stacked, bias: linear(rows, stacked[expert], None if bias is None else bias[expert])


def gathered_experts(
    x: Tensor, chosen: Tensor, weights: Tensor, experts: ExpertWeights, fusing: bool = False
) -> Tensor:
    """Static shapes, reading only the chosen experts: for a few tokens. `fusing` says that Inductor compiles this."""

    def project(rows: Tensor, stacked: Tensor, bias: Tensor | None) -> Tensor:
        picked = F.embedding(chosen, stacked.flatten(1)).view(*chosen.shape, *stacked.shape[1:])  # [N, K, out, in]
        if fusing:  # it reads the weights in place for a multiply and sum, and would copy them for a matmul
            out = (picked.float() * rows.float()[:, :, None]).sum(3).to(x.dtype)
        else:
            out = (picked @ rows[..., None]).squeeze(3)
        return out if bias is None else out + F.embedding(chosen, bias)

    return (experts.run(x[:, None], project) * weights[..., None]).sum(1).to(x.dtype)


def fits_grouped_mm(experts: ExpertWeights) -> bool:
    aligned = all(width % 8 == 0 for width in experts.gate.shape[1:])
    return aligned and experts.gate.dtype == torch.bfloat16 and hasattr(torch, "_grouped_mm")


def grouped_experts(x: Tensor, chosen: Tensor, weights: Tensor, experts: ExpertWeights) -> Tensor:
    """Static shapes and the least arithmetic, by torch's grouped matmul: for many tokens."""
    by_expert, order = chosen.flatten().sort()
    ends = (by_expert <= torch.arange(len(experts.gate), device=x.device)[:, None]).sum(1).int()

    def project(rows: Tensor, stacked: Tensor, bias: Tensor | None) -> Tensor:
        out = torch._grouped_mm(rows, stacked.mT, offs=ends)
        return out if bias is None else out + bias[by_expert]

    by_token = experts.run(x[order // chosen.shape[1]], project)[order.argsort()].view(*chosen.shape, -1)
    return (by_token * weights[..., None]).sum(1).to(x.dtype)


def dense_experts(x: Tensor, chosen: Tensor, weights: Tensor, experts: ExpertWeights) -> Tensor:
    """Static shapes, every expert on every token: for many tokens inside a graph."""

    def project(rows: Tensor, stacked: Tensor, bias: Tensor | None) -> Tensor:
        out = rows @ stacked.mT  # [E, N, out]
        return out if bias is None else out + bias[:, None]

    shares = weights.new_zeros(x.shape[0], experts.gate.shape[0]).scatter(1, chosen, weights)
    return (experts.run(x, project) * shares.T[..., None]).sum(0).to(x.dtype)


def looped_experts(
    x: Tensor, chosen: Tensor, weights: Tensor, experts: ExpertWeights, linear: Callable[..., Tensor]
) -> Tensor:
    """The least arithmetic, at the price of reading the routing back to the host."""
    out = torch.zeros_like(x, dtype=weights.dtype)
    for expert in chosen.unique().tolist():
        tokens, place = torch.where(chosen == expert)
        out.index_add_(0, tokens, experts.run(x[tokens], by_one_expert(expert, linear)) * weights[tokens, place, None])
    return out.to(x.dtype)
