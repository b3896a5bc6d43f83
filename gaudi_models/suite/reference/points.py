"""The places in transformers' model where FP8 rounds an activation, reached without changing its code."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

# Gets a point's name and its tensor, and returns the tensor to go on with.
Visit = Callable[[str, Tensor], Tensor]

NEVER_ROUNDED = (".gate", ".router", ".shared_expert_gate", ".kv_b_proj")


def text_name(path: str) -> str:
    """Returns the name that a part of a multimodal model's text side has in a text model."""
    return path.replace("model.language_model", "model", 1)


def point_of(linear: str) -> str:
    """All experts of a layer share their points."""
    return re.sub(r"\.experts\.\d+\.", ".experts.", linear)


def visit_points(model: Any, visit: Visit, rounds_scores: bool = False) -> None:
    """Forwards are wrapped, so that hooks still see a module's input as it arrived."""
    model.config.get_text_config()._attn_implementation = "sdpa"  # which is the call that is replaced
    for path, module in model.named_modules():
        name = text_name(path)
        if isinstance(module, nn.Linear) and not name.endswith(NEVER_ROUNDED):
            module.forward = partial(_linear, module.forward, partial(visit, point_of(name)))  # type: ignore[method-assign]
        elif name.endswith(".self_attn"):
            cap, module.attn_logit_softcapping = getattr(module, "attn_logit_softcapping", None), None  # applied here
            see = (lambda point, x: x) if hasattr(module, "kv_b_proj") else visit  # A latent cache has no points.
            attention = partial(_attention, name, module, see, rounds_scores, cap)
            module.forward = _Replacing(F.scaled_dot_product_attention, attention).around(module.forward)
        elif name.endswith(".experts") and hasattr(module, "gate_up_proj_bias"):  # gpt-oss multiplies with @.
            module.forward = _Replacing(Tensor.matmul, partial(_expert_product, name, module, visit)).around(
                module.forward
            )
        elif name.endswith(".experts") and not isinstance(module, nn.ModuleList):  # transformers 5
            module.forward = _Replacing(F.linear, partial(_expert_linear, name, module, visit)).around(module.forward)


class _Replacing(TorchFunctionMode):
    def __init__(self, function: Callable[..., Any], replacement: Callable[..., Any]) -> None:
        super().__init__()
        self._function, self._replacement = function, replacement

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        return (self._replacement if func is self._function else func)(*args, **(kwargs or {}))

    def around(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            with self:
                return forward(*args, **kwargs)

        return run


def _linear(forward: Callable[[Tensor], Tensor], visit: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return forward(visit(x))


def _expert_linear(name: str, experts: Any, visit: Visit, x: Tensor, weight: Tensor, bias: Any = None) -> Tensor:
    if weight.untyped_storage().data_ptr() == experts.down_proj.untyped_storage().data_ptr():
        return F.linear(visit(f"{name}.down_proj", x), weight, bias)
    halves = zip(("gate_proj", "up_proj"), weight.chunk(2), strict=True)
    return torch.cat([F.linear(visit(f"{name}.{projection}", x), half) for projection, half in halves], -1)


def _expert_product(name: str, experts: Any, visit: Visit, x: Tensor, weight: Tensor) -> Tensor:
    """The weight is [in, out], with the gate's outputs and the others in turn."""
    if weight.untyped_storage().data_ptr() == experts.down_proj.untyped_storage().data_ptr():
        return visit(f"{name}.down_proj", x) @ weight
    parts = [visit(f"{name}.{each}", x) @ weight[:, at::2] for at, each in enumerate(("gate_proj", "up_proj"))]
    return torch.stack(parts, -1).flatten(-2)


def _attention(
    name: str,
    module: nn.Module,
    visit: Visit,
    rounds_scores: bool,
    cap: float | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    **_: Any,
) -> Tensor:
    dtype, copies = q.dtype, q.shape[1] // k.shape[1]
    q, k, v = (visit(f"{name}.{point}", x).float() for point, x in (("queries", q), ("keys", k), ("values", v)))
    scores, scale = q @ k.repeat_interleave(copies, 1).mT, scale or q.shape[-1] ** -0.5
    scores = (scores.to(dtype) * scale).float() if rounds_scores else scores * scale
    if cap:
        scores = cap * torch.tanh(scores / cap)
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    if attn_mask is not None:
        scores = scores.masked_fill(~attn_mask if attn_mask.dtype == torch.bool else attn_mask < 0, -1e30)
    keys = scores.shape[-1]
    if (sinks := getattr(module, "sinks", None)) is not None:
        # In a decode step, transformers has the heads that share a key pose as several queries.
        scores = torch.cat([scores, sinks.float().view(q.shape[1], -1, 1).expand_as(scores[..., :1])], -1)
    # The probabilities are no point: a reference that rounded them would lose a long context along with the engine.
    return (scores.softmax(-1)[..., :keys] @ v.repeat_interleave(copies, 1)).to(dtype)
