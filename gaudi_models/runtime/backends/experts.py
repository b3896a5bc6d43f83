"""Four routes through the routed experts. Tokens are [N, H]; choices and weights are [N, K]."""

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


def gathered_experts(
    x: Tensor, chosen: Tensor, weights: Tensor, experts: ExpertWeights, fusing: bool = False
) -> Tensor:
    """Static shapes, reading only the chosen experts: for a few tokens. `fusing` says that Inductor compiles this."""

    def project(stacked: Tensor, rows: Tensor) -> Tensor:
        picked = F.embedding(chosen, stacked.flatten(1)).view(*chosen.shape, *stacked.shape[1:])  # [N, K, out, in]
        if fusing:  # it reads the weights in place for a multiply and sum, and would copy them for a matmul
            return (picked.float() * rows.float()[:, :, None]).sum(3).to(x.dtype)
        return (picked @ rows[..., None]).squeeze(3)

    inner = ACTIVATIONS[experts.activation](project(experts.gate, x[:, None])) * project(experts.up, x[:, None])
    return (project(experts.down, inner) * weights[..., None]).sum(1).to(x.dtype)


def fits_grouped_mm(experts: ExpertWeights) -> bool:
    aligned = all(width % 8 == 0 for width in experts.gate.shape[1:])
    return aligned and experts.gate.dtype == torch.bfloat16 and hasattr(torch, "_grouped_mm")


def grouped_experts(x: Tensor, chosen: Tensor, weights: Tensor, experts: ExpertWeights) -> Tensor:
    """Static shapes and the least arithmetic, by torch's grouped matmul: for many tokens."""
    by_expert, order = chosen.flatten().sort()
    ends = (by_expert <= torch.arange(len(experts.gate), device=x.device)[:, None]).sum(1).int()

    def project(stacked: Tensor, rows: Tensor) -> Tensor:
        return torch._grouped_mm(rows, stacked.mT, offs=ends)

    rows = x[order // chosen.shape[1]]
    inner = ACTIVATIONS[experts.activation](project(experts.gate, rows)) * project(experts.up, rows)
    by_token = project(experts.down, inner)[order.argsort()].view(*chosen.shape, -1)
    return (by_token * weights[..., None]).sum(1).to(x.dtype)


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
