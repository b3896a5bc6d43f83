"""Runs one saved call of a Gaudi kernel, and prints its error against plain fp32 on the CPU.

It needs only torch and habana_frameworks. The call is in call.safetensors, beside this file.
The exit status is 1 if the error is over its limit.
"""

import importlib
import json
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

CALL_FILE = "call.safetensors"
_DTYPES = {
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "I64": "int64",
    "I32": "int32",
    "U8": "uint8",
    "BOOL": "bool",
}
_MASKED = -1e8
_LARGEST_FP8 = 240  # on Gaudi 2; larger values differ between cards


# Each of these takes its kernel's arguments, in fp32. NaN marks a result that the kernel does not promise.


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    softmax_mode: str = "None",
    recompute_mode: bool | None = None,
    valid_seq_len: Tensor | None = None,
    seq_padding_type: str = "left",
) -> Tensor:
    k, v = (each.repeat_interleave(q.shape[-3] // k.shape[-3], -3) for each in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    keys, padded = scores.shape[-1], torch.tensor([[False]])
    if attn_mask is not None:
        scores = scores + (attn_mask.float().log() if attn_mask.dtype == torch.bool else attn_mask)
    if is_causal:
        scores = scores + torch.ones(scores.shape[-2:]).tril().log()
    if valid_seq_len is not None:
        real, slots = valid_seq_len.view(-1, *[1] * (q.dim() - 1)), torch.arange(keys)
        padded = slots < keys - real if seq_padding_type.lower() == "left" else slots >= real
    scores = scores.masked_fill(padded, -math.inf)
    return (scores.softmax(-1) @ v).masked_fill(padded.mT | (scores.amax(-1, keepdim=True) < _MASKED), math.nan)


def fp8_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    d_scale_q: Tensor,
    d_scale_k: Tensor,
    d_scale_v: Tensor,
    q_scale_s: Tensor,
    d_scale_s: Tensor,
    recompute: bool | None = None,
    **rest: Any,
) -> Tensor:
    return attention(q * d_scale_q, k * d_scale_k, v * d_scale_v, **rest) * q_scale_s * d_scale_s


def rope(p: Tensor, cos: Tensor, sin: Tensor, position_ids: Tensor) -> Tensor:
    first, second = p.chunk(2, -1)
    cos, sin = (table.flatten(0, -2)[position_ids][:, None] for table in (cos, sin))
    return p * cos + torch.cat((-second, first), -1) * sin


def rms_norm(data_in: Tensor, gamma: Tensor, eps: float) -> Tensor:
    return data_in * (data_in.square().mean(-1, keepdim=True) + eps).rsqrt() * gamma


def experts(
    hidden_states: Tensor,
    expert_routing_table: Tensor,
    router_weights: Tensor,
    w1: list[Tensor],
    w2: list[Tensor],
    w3: list[Tensor],
    permuted_weights: bool,
    activation: str,
    experts_min: int,
    experts_max: int,
) -> Tensor:
    total, activate = torch.zeros_like(hidden_states), getattr(torch.nn.functional, activation)
    for expert, weights in enumerate(zip(w1, w2, w3, strict=True), experts_min):
        gate, up, down = (each.T if permuted_weights else each for each in weights)
        share = (router_weights * (expert_routing_table == expert)).sum(-1, keepdim=True)
        total += share * ((activate(hidden_states @ gate) * (hidden_states @ up)) @ down)
    return total


def to_fp8(input: Tensor, scale: Tensor, stochastic_rounding: bool, is_amax: bool, dtype: torch.dtype) -> Tensor:
    return (input * scale).masked_fill((input * scale).abs() > _LARGEST_FP8, math.nan).to(dtype).float()


def from_fp8(input: Tensor, scale: Tensor, out_dtype: torch.dtype) -> Tensor:
    return input * scale


def fp8_gemm(
    A: Tensor,
    trans_A: bool,
    B: Tensor,
    trans_B: bool,
    D: Tensor | None,
    out_dtype: torch.dtype,
    A_scale_inv: Tensor,
    B_scale_inv: Tensor,
    bias: Tensor | None,
    accumulate: bool,
) -> Tensor:
    product = (A.mT if trans_A else A) @ (B.mT if trans_B else B) * A_scale_inv * B_scale_inv
    return product + (0 if bias is None else bias) + (D if accumulate and D is not None else 0)


def from_uint4(input: Tensor, scale: Tensor, zero_point: Tensor, out_dtype: torch.dtype) -> Tensor:
    codes, zeros = ((each[..., None] >> torch.arange(0, 32, 4) & 15).flatten(1) for each in (input, zero_point))
    return ((codes.unflatten(0, (len(scale), -1)) - zeros[:, None]) * scale[:, None]).flatten(0, 1)


class Kernel(NamedTuple):
    module: str  # under habana_frameworks.torch; empty for torch.ops.hpu
    plain: Callable[..., Tensor]
    least_limit: float = 0.0

    def place(self, name: str) -> tuple[Any, str]:
        """Returns what holds the kernel, and its name there."""
        owner = importlib.import_module(f"habana_frameworks.torch.{self.module}") if self.module else torch.ops.hpu
        outer, _, last = name.rpartition(".")
        return getattr(owner, outer) if outer else owner, last


KERNELS = {
    "FusedSDPA.apply": Kernel("hpex.kernels", attention),
    "fp8_fused_sdpa": Kernel("hpex.kernels", fp8_attention, 0.1),  # It rounds the probabilities to FP8.
    "RotaryPosEmbeddingHelperV2.apply": Kernel("hpex.kernels", rope),
    "FusedRMSNorm.apply": Kernel("hpex.normalization", rms_norm),
    "mixture_of_experts": Kernel("", experts),
    "cast_to_fp8_v2": Kernel("", to_fp8),
    "cast_from_fp8": Kernel("", from_fp8),
    "fp8_gemm_v2": Kernel("", fp8_gemm),
    "convert_from_uint4": Kernel("", from_uint4),
}
# The error's size as a share of the result's. bf16 keeps 8 bits, and a wrong kernel is off by tens of percent.
LIMITS = {"float32": 1e-3, "bfloat16": 3e-2}


def with_tensors(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, list | tuple):
        return [with_tensors(each, change) for each in value]
    if isinstance(value, dict):
        return {name: with_tensors(each, change) for name, each in value.items()}
    return change(value) if isinstance(value, Tensor) else value


def error_and_limit(name: str, args: Any, keywords: Any, result: Any) -> tuple[float, float]:
    def widened(tensor: Tensor) -> Tensor:
        return tensor.cpu().float() if tensor.is_floating_point() else tensor.cpu()

    kernel, found = KERNELS[name], result[0] if isinstance(result, tuple | list) else result
    expected = kernel.plain(*with_tensors(args, widened), **with_tensors(keywords, widened))
    promised = ~expected.isnan()
    error = ((widened(found) - expected)[promised].norm() / expected[promised].norm().clamp(min=1e-30)).item()
    limit = max(LIMITS["float32" if found.dtype == torch.float32 else "bfloat16"], kernel.least_limit)
    return math.inf if math.isnan(error) else error, limit


def read_call(path: Path) -> dict[str, Any]:
    """A safetensors file is the length of a JSON header, that header, and the tensors' bytes."""
    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])

    def decoded(value: dict[str, Any]) -> Any:
        if "tensor" in value:
            entry = header[value["tensor"]]
            first, end = (start + offset for offset in entry["data_offsets"])
            flat = torch.frombuffer(bytearray(data[first:end]), dtype=getattr(torch, _DTYPES[entry["dtype"]]))
            return flat.view(entry["shape"])
        return getattr(torch, value["torch_dtype"]) if "torch_dtype" in value else value

    return json.loads(header["__metadata__"]["call"], object_hook=decoded)


def replay(path: Path) -> tuple[str, float, float]:
    """Returns the kernel's name, its error and the limit."""
    importlib.import_module("habana_frameworks.torch.core")
    call = read_call(path)
    name, (args, keywords) = call["kernel"], with_tensors([call["args"], call["keywords"]], lambda x: x.to("hpu"))
    with torch.no_grad():
        result = getattr(*KERNELS[name].place(name))(*args, **keywords)
    return name, *error_and_limit(name, call["args"], call["keywords"], result)


if __name__ == "__main__":
    name, error, limit = replay(Path(__file__).with_name(CALL_FILE))
    print(f"{name}: relative error {error:.3g} against plain fp32, where {limit:g} is allowed")
    sys.exit(int(error > limit))
