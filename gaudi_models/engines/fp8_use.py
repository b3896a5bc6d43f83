"""Seeing what of our decoder really runs in FP8."""

from typing import Any

import torch

from gaudi_models.backends.base import Backend
from gaudi_models.backends.fp8 import FP8, Scaled
from gaudi_models.engines.protocol import Fp8Use
from gaudi_models.layers.step import StepInputs
from gaudi_models.models.decoder import Decoder
from gaudi_models.quant.fp8_modules import Fp8Linear, Quantizer


@torch.no_grad()
def observe_fp8(model: Decoder, backend: Backend) -> Fp8Use:
    """Runs a prefill and a decode step with no graphs. A point counts if the device got its scale in both."""
    cache = model.allocate_cache(1, 3, backend)
    steps = (([0, 0], 1, None), ([0], 2, 3))
    used = []
    for tokens, last, span in steps:
        inputs = StepInputs(backend.upload([tokens]), backend.upload([0]), backend.upload([last]))
        watched: Any = _Watched(backend)
        model.logits(model(inputs, watched, cache, span), watched)
        used.append(
            {each.point for each in model.modules() if isinstance(each, Quantizer) and id(each.scale) in watched.scales}
        )
    scales: dict[str, float] = {}
    for module in model.modules():
        if isinstance(module, Quantizer) and all(module.point in points for points in used):
            scales[module.point] = max(scales.get(module.point, 0.0), module.scale.item())
        elif isinstance(module, Fp8Linear) and module.weight.dtype == FP8:
            scales[f"{module.stored_name}.weight"] = module.weight_scale.max().item()
    layers = enumerate(cache.layers)
    return Fp8Use(
        scales, [f"model.layers.{i}.self_attn" for i, each in layers if each.keys.dtype == each.values.dtype == FP8]
    )


class _Watched:
    """A backend that notes the scales that it rounds with."""

    compiler = None

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.scales: set[int] = set()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def to_fp8(self, x: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
        self.scales.add(id(scale))
        return self._backend.to_fp8(x, scale)

    def attend_fp8(self, q: Scaled, k: Scaled, v: Scaled, share_scale: torch.Tensor, *rest: Any) -> torch.Tensor:
        self.scales.add(id(share_scale))
        return self._backend.attend_fp8(q, k, v, share_scale, *rest)
