"""Each operation that a device may replace, beside plain fp32 torch on the host."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from gaudi_models.base.fp8_config import FP8_LIMITS
from gaudi_models.base.options import RunOptions
from gaudi_models.errors import first_line
from gaudi_models.runtime.backends.attention import Scoring
from gaudi_models.runtime.backends.base import Backend
from gaudi_models.runtime.backends.cpu.backend import CpuBackend
from gaudi_models.runtime.backends.experts import ExpertWeights
from gaudi_models.runtime.backends.fp8 import Scaled
from gaudi_models.runtime.backends.packed import Codes
from gaudi_models.runtime.layers.step import visible_keys
from gaudi_models.runtime.opening import open_backend
from gaudi_models.suite.samples.weights import draw
from gaudi_models.triage.ticket.reproduce import LIMITS

_LENGTH, _PADDING = 48, 19


@dataclass(frozen=True)
class OpResult:
    name: str
    dtype: str
    error: float | None  # None: it raised
    problem: str
    remedy: str


@dataclass(frozen=True)
class DeviceReport:
    device: str
    total_memory: int
    notes: list[str]
    ops: list[OpResult]


class _Trial(NamedTuple):
    name: str
    remedy: str
    run: Callable[[Backend], Tensor]


def try_ops(options: RunOptions) -> DeviceReport:
    plain, results, notes = CpuBackend(RunOptions()), [], []
    for dtype in LIMITS:
        backend = open_backend(replace(options, dtype=dtype, attention="flash_causal"))
        results += [_compare(trial, backend, plain) for trial in _trials(backend.fp8_card in FP8_LIMITS)]
        notes += backend.notes()
    return DeviceReport(backend.describe(), backend.memory().total, list(dict.fromkeys(notes)), results)


def _compare(trial: _Trial, backend: Backend, plain: Backend) -> OpResult:
    dtype, expected = backend.options.dtype, trial.run(plain)
    try:
        error = ((trial.run(backend).cpu().float() - expected).norm() / expected.norm()).item()
    except Exception as raised:  # whatever a kernel raises is the finding
        return OpResult(trial.name, dtype, None, f"raised {type(raised).__name__}: {first_line(raised)}", trial.remedy)
    if not error <= LIMITS[dtype]:  # NaN too
        return OpResult(trial.name, dtype, None, f"off by {error:.2g}, over {LIMITS[dtype]:g}", trial.remedy)
    return OpResult(trial.name, dtype, error, "", "")


def _trials(has_fp8: bool) -> Iterator[_Trial]:
    no_flash = "leave out --use_flash_attention"
    yield _Trial("RMSNorm", "pass --plain_ops rms_norm", lambda backend: _rms_norm(backend, 0))
    yield _Trial("RMSNorm with 1 + w", "pass --plain_ops rms_norm", lambda backend: _rms_norm(backend, 1))
    yield _Trial("RoPE", "pass --plain_ops rope", _rope)
    yield _Trial("experts", "pass --plain_ops experts", _experts)
    yield _Trial("attention, masked", no_flash, _attention)
    yield _Trial("attention, one token", no_flash, lambda backend: _attention(backend, queries=1))
    yield _Trial("attention, scores near 2,048", no_flash, lambda backend: _attention(backend, lift=128))
    yield _Trial(
        "attention, causal with padding",
        "leave out --flash_attention_causal_mask",
        lambda backend: _attention(backend, causal=True),
    )
    yield _Trial("4-bit weights", "use a checkpoint that is not GPTQ", _packed_linear)
    if has_fp8:
        yield _Trial("FP8 cast and matmul", "unset QUANT_CONFIG", _fp8_linear)


def _put(backend: Backend, *tensors: Tensor) -> list[Tensor]:
    """Rounded to bf16 for every backend, so that all start from the same numbers."""
    return [tensor.bfloat16().to(backend.dtype).to(backend.device) for tensor in tensors]


def _rms_norm(backend: Backend, offset: float) -> Tensor:
    x, weight = _put(backend, draw("x", 2, 5, 256), draw("gain", 256))
    return backend.rms_norm(x, weight, 1e-6, offset)


def _rope(backend: Backend) -> Tensor:
    [x], angles = _put(backend, draw("x", 2, 4, 5, 64)), draw("angles", 2, 1, 5, 32).repeat(1, 1, 1, 2)
    return backend.rotate(x, angles.cos().to(backend.device), angles.sin().to(backend.device))


def _experts(backend: Backend) -> Tensor:
    shares, chosen = draw("router", 6, 4).softmax(-1).topk(2)
    stacked = [draw(name, 4, 128, 256) / 16 for name in ("gate", "up")] + [draw("down", 4, 256, 128) / 11]
    x, gate, up, down = _put(backend, draw("x", 6, 256), *stacked)
    experts = ExpertWeights(gate, up, down, "silu")
    return backend.experts(x, chosen.to(backend.device), shares.to(backend.device), experts)


def _packed_linear(backend: Backend) -> Tensor:
    codes, zeros = ((draw(name, rows, 64) * 3 + 8).clamp(0, 15).byte() for name, rows in (("codes", 256), ("zeros", 2)))
    weight = backend.pack(Codes(codes, zeros, draw("scales", 2, 64).abs(), bits=4))
    return backend.packed_linear(_put(backend, draw("x", 3, 256))[0], weight)


def _fp8_linear(backend: Backend) -> Tensor:
    scale = torch.tensor(2.0**-4).to(backend.device)
    x, weight = (
        Scaled(backend.to_fp8(each, scale), scale) for each in _put(backend, draw("x", 3, 256), draw("w", 64, 256))
    )
    return backend.fp8_linear(x, weight, None)


def _attention(backend: Backend, queries: int = _LENGTH, causal: bool = False, lift: float = 0) -> Tensor:
    q, k, v = draw("q", 2, 4, queries, 64), draw("k", 2, 2, _LENGTH, 64), draw("v", 2, 2, _LENGTH, 64)
    q[..., 0] = k[..., 0] = lift
    slots, padding = backend.upload(range(_LENGTH - queries, _LENGTH)), backend.upload([0, _PADDING])
    visibility = visible_keys(slots, _LENGTH, padding, None, causal)
    q, k, v = _put(backend, q, k, v)
    out = backend.attend(q, k, v, visibility, Scoring(1 / 8))
    return out[:, :, _PADDING - _LENGTH :]  # padded rows may hold anything
