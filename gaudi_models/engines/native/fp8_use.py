"""Seeing what of our decoder really runs in FP8."""

import math
from typing import Any

import torch

from gaudi_models.engines.protocol import Fp8Use
from gaudi_models.runtime.backends.attention import Scoring, Visibility
from gaudi_models.runtime.backends.base import Backend
from gaudi_models.runtime.backends.fp8 import FP8, Scaled
from gaudi_models.runtime.layers.step import StepInputs
from gaudi_models.runtime.models.decoder import Decoder
from gaudi_models.runtime.quant.fp8_modules import Fp8Linear, Fp8MatmulCore, Quantizer
from gaudi_models.runtime.weights import stored_name

# A backend may choose its kernel by the number of keys.
_PROBED_KEYS = (1000, 128_000)


@torch.no_grad()
def observe_fp8(model: Decoder, backend: Backend) -> Fp8Use:
    """Runs a prefill and a decode step with no graphs. A point counts if the device got its scale in both."""
    cache = model.allocate_cache(1, 3, backend)
    steps = (([0, 0], 1, None), ([0], 2, 3))
    quantizers = [each for each in model.modules() if isinstance(each, Quantizer)]
    cores = {
        stored_name(name).removesuffix(".core"): each
        for name, each in model.named_modules()
        if isinstance(each, Fp8MatmulCore)
    }
    used = []
    for tokens, last, span in steps:
        inputs = StepInputs(backend.upload([tokens]), backend.upload([0]), backend.upload([last]))
        watched: Any = _Watched(backend)
        model.logits(model(inputs, watched, cache, span), watched)
        points = {each.point for each in quantizers if id(each.scale) in watched.scales}
        used.append(
            points - {core.queries.point for core in cores.values() if id(core.queries.scale) not in watched.attended}
        )
    scales: dict[str, float] = {}
    for module in model.modules():
        if isinstance(module, Quantizer) and all(module.point in points for points in used):
            scales[module.point] = max(scales.get(module.point, 0.0), module.scale.item())
        elif isinstance(module, Fp8Linear) and module.weight.dtype == FP8:
            scales[f"{module.stored_name}.weight"] = module.weight_scale.max().item()
    layers = enumerate(cache.layers)
    caches = [f"model.layers.{i}.self_attn" for i, each in layers if all(held.dtype == FP8 for held in each.tensors)]
    head_dim = model.config.head_dim
    kept = {
        f"{name} over {keys:,} tokens": attention_kept(core, backend, keys, head_dim)
        for name, core in list(cores.items())[:1]  # all layers run the same code
        for keys in _PROBED_KEYS
    }
    linears = (each for each in model.modules() if isinstance(each, Fp8Linear))
    return Fp8Use(scales, caches, kept, [f"{each.stored_name}.weight" for each in linears if each.weight_scale.dim()])


def attention_kept(core: Fp8MatmulCore, backend: Backend, keys: int, head_dim: int) -> float:
    """One query attends to a sink and an even tail. The result is the tail's weight, as a share of the exact one.

    Every input is 0 or its own scale, which FP8 holds exactly, so any loss is the probabilities'.
    """
    is_sink = (torch.arange(keys) == 0).float()[None, None, :, None]
    first = (torch.arange(head_dim) == 0).float()
    sizes = [each.scale.item() for each in (core.queries, core.keys, core.values)]
    states = first.view(1, 1, 1, -1), is_sink * first, (1 - is_sink) * first
    q, k, v = ((each * size).to(backend.dtype).to(backend.device) for each, size in zip(states, sizes, strict=True))
    mask = torch.ones(1, 1, 1, keys, dtype=torch.bool).to(backend.device)
    visibility = Visibility(backend.upload(range(keys)), backend.upload([0]), mask)
    sink_score = round(math.log(keys))  # exact in bf16, and it gives the sink about half of the attention
    scoring = Scoring(sink_score / (sizes[0] * sizes[1]))
    out = core(q, *core.to_stored(k, v, backend), visibility, scoring, backend)
    exact = (keys - 1) / (keys - 1 + math.exp(sink_score))
    return out.cpu().flatten()[0].item() / sizes[2] / exact


class _Watched:
    """A backend that notes the scales that it rounds with."""

    compiler = None

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.scales: set[int] = set()
        self.attended: set[int] = set()  # the scales of the queries that attention got in FP8

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def to_fp8(self, x: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
        self.scales.add(id(scale))
        return self._backend.to_fp8(x, scale)

    def attend_fp8(self, q: Scaled, *rest: Any) -> torch.Tensor:
        self.attended.add(id(q.scale))
        return self._backend.attend_fp8(q, *rest)
