"""Summing each product in parts, as a kernel that splits its inner dimension does, or ranks that add their shares."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gaudi_models.devices.processor import lacks_a_bf16_library, prefers_onednn

PARTS = 8
_WEIGHTS_WORTH_ONEDNN = 2**16


def is_slow(dtype: torch.dtype) -> bool:
    """Whether a product in one part, which is the same sum, is faster than torch's own."""
    return {torch.float16: True, torch.bfloat16: lacks_a_bf16_library(), torch.float32: prefers_onednn()}[dtype]


class SplitProducts(TorchFunctionMode):
    """Each part is rounded to the inputs' dtype, and so is each sum of parts."""

    def __init__(self, parts: int = PARTS) -> None:
        super().__init__()
        self._parts = parts

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if func is F.linear and not kwargs:
            return _in_parts(self._parts, *args)
        if func is torch.addmm and not kwargs:  # GPT-2's kind holds its weights as [in, out].
            return _in_parts(self._parts, args[1], args[2].T, args[0])
        return func(*args, **(kwargs or {}))


def _in_parts(count: int, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """The bias joins the first part."""
    biases = [None if bias is None else bias.float(), *[None] * count]
    triples = zip(x.chunk(count, -1), weight.chunk(count, -1), biases, strict=False)
    parts = (_linear(inputs.float(), weights.float(), added).to(x.dtype) for inputs, weights, added in triples)
    return sum(parts, next(parts))


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """In fp32. oneDNN's product has no gradient."""
    is_large = weight.numel() >= _WEIGHTS_WORTH_ONEDNN and x.numel() and weight.is_contiguous()
    if is_large and prefers_onednn() and not torch.is_grad_enabled():
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return F.linear(x, weight, bias)
