"""Summing each product in parts, as a kernel that splits its inner dimension does, or ranks that add their shares."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

PARTS = 8


def is_slow(dtype: torch.dtype) -> bool:
    """Without a library for 16 bits, a product in one part is the same sum, and several times faster."""
    has_bf16 = not torch.backends.mkldnn.is_available() or torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return dtype == torch.float16 or (dtype == torch.bfloat16 and not has_bf16)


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
    parts = (F.linear(inputs.float(), weights.float(), added).to(x.dtype) for inputs, weights, added in triples)
    return sum(parts, next(parts))
