"""Other ways to compute the reference's products: in parts, which rounds otherwise, or with a faster library."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gaudi_models.devices.processor import lacks_a_bf16_library

PARTS = 8
_WEIGHTS_WORTH_ONEDNN = 2**16
_WIDENED_AT_ONCE = 2**21  # weights


def is_slow(dtype: torch.dtype) -> bool:
    """Without a library for 16 bits, a product in one part is the same sum, and several times faster."""
    return dtype == torch.float16 or (dtype == torch.bfloat16 and lacks_a_bf16_library())


class SplitProducts(TorchFunctionMode):
    """As a kernel that splits its inner dimension, or ranks that add their shares.

    Each part is rounded to the inputs' dtype, and so is each sum of parts.
    """

    def __init__(self, parts: int = PARTS) -> None:
        super().__init__()
        self._parts = parts

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if func is F.linear and not kwargs:
            return _in_parts(self._parts, *args)
        if func is torch.addmm and not kwargs:  # GPT-2's kind holds its weights as [in, out].
            return _in_parts(self._parts, args[1], args[2].T, args[0])
        return func(*args, **(kwargs or {}))


class OneDnnProducts(TorchFunctionMode):
    """For large products in fp32 that need no gradient."""

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if func is F.linear and not kwargs and not torch.is_grad_enabled():
            x, weight, bias = args[0], args[1], (*args, None)[2]
            is_large = weight.numel() >= _WEIGHTS_WORTH_ONEDNN and x.numel()
            if is_large and x.dtype == weight.dtype == torch.float32 and weight.is_contiguous():
                return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
        return func(*args, **(kwargs or {}))


def _in_parts(count: int, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """The bias joins the first part."""
    if len(weight) > (step := max(1, _WIDENED_AT_ONCE * count // weight.shape[1])):
        outputs = (slice(start, start + step) for start in range(0, len(weight), step))
        return torch.cat([_in_parts(count, x, weight[at], None if bias is None else bias[at]) for at in outputs], -1)
    biases = [None if bias is None else bias.float(), *[None] * count]
    triples = zip(x.chunk(count, -1), weight.chunk(count, -1), biases, strict=False)
    parts = (F.linear(inputs.float(), weights.float(), added).to(x.dtype) for inputs, weights, added in triples)
    return sum(parts, next(parts))
