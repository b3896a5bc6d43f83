"""FP8 in transformers' model. Scales and rounding are worked out here, apart from the engine's code."""

import hashlib
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gaudi_models.base.options import RunOptions
from gaudi_models.suite.reference.points import NEVER_ROUNDED, point_of, visit_points
from gaudi_models.suite.reference.rope import is_dynamic, rope_threshold

_LARGEST = {"gaudi2": 240, "gaudi3": 448}
_ALIGNED = {"gaudi2": [2.0**-8, 2.0**-4, 1.0, 2.0**4], "gaudi3": [2.0**power for power in range(-55, 8)]}
_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
_STATES = ("queries", "keys", "values")


def nearest_e4m3(x: Tensor, largest: float) -> Tensor:
    """Three bits after the point, steps of 2^-9 at the finest, and ties to even."""
    x = x.clamp(-largest, largest)
    step = (torch.frexp(x).exponent - 4).clamp(min=-9).float().exp2()
    return (x / step).round() * step


def measure_activations(texts: Sequence[list[int]], model: Any, prompts: Sequence[int] = ()) -> dict[str, float]:
    """With the lengths of their `prompts`, the texts are measured as generation reads them."""
    largest: dict[str, float] = {}

    def note(point: str, x: Tensor) -> Tensor:
        if x.numel():
            largest[point] = max(largest.get(point, 0), x.abs().max().item())
        return x

    visit_points(model, note)
    threshold = 0 if is_dynamic(model) else rope_threshold(model) or 0
    for text, prompt in zip(texts, prompts or map(len, texts), strict=True):
        if prompt <= threshold < len(text):  # LongRoPE reads it anew from there, and not for the head.
            model(torch.tensor([text[:threshold]]), use_cache=False)
            model(torch.tensor([text]), use_cache=False, logits_to_keep=len(text) - threshold)
        else:
            model(torch.tensor([text]), use_cache=False)
    return {point: float(f"{value:.4g}") for point, value in sorted(largest.items())}


class Fp8Rounding:
    def __init__(self, options: RunOptions, card: str, maxabs: dict[str, float], num_layers: int) -> None:
        assert options.fp8
        self._options, self._config, self._card, self._maxabs = options, options.fp8, card, maxabs
        self._scales_for = "gaudi2" if options.fp8.gaudi2_scales else card
        self.scales: dict[str, float] = {}  # of what has run; for a weight with several, the largest
        rounded = [options.rounds_attention(f"model.layers.{layer}.self_attn") for layer in range(num_layers)]
        config = self._config
        choices = (config.scale_method, config.allowed, config.blocked, self._scales_for, card, rounded)
        self.label = f"fp8_{card}_{_digest(choices)}"  # the same for runs that round at the same points
        # A stored variant with no such mark has rounded probabilities, so it must not be found.
        marks = ["exact probabilities"] if any(rounded) else []
        self.key = f"{self.label}_{_digest([*sorted(maxabs.items()), *marks])}"  # and with the same scales

    def install(self, model: Any, rounds_scores: bool) -> None:
        self._num_experts = getattr(model.config, "num_experts", 0) or getattr(model.config, "num_local_experts", 0)
        self._active: dict[str, bool] = {}
        visit_points(model, self._round_activation, rounds_scores)
        # Just before a layer runs, since it may have been read from disk only then.
        text = getattr(model.model, "language_model", model.model)
        blocks = {f"model.layers.{index}": layer for index, layer in enumerate(text.layers)}
        for name, block in (blocks | {"lm_head": model.lm_head}).items():
            block.register_forward_pre_hook(lambda block, _, name=name: self._round_weights(name, block))

    def _rounds(self, point: str) -> bool:
        if point not in self._active:
            module, _, last = point.rpartition(".")
            if last in _STATES:
                cached = last in _STATES[1:] and self._config.admits(
                    "KVCache", f"{module}.k_cache", f"{module}.v_cache"
                )
                multiplies = self._options.rounds_attention(module)
                admitted = cached or multiplies
                needed = [f"{module}.{each}" for each in (_STATES if multiplies else _STATES[1:])]
            elif module.endswith(".experts"):
                paths = (f"{module}.{expert}.{each}" for expert in range(self._num_experts) for each in _PROJECTIONS)
                admitted, needed = self._config.admits("Linear", *paths), [f"{module}.{each}" for each in _PROJECTIONS]
            else:
                admitted, needed = self._config.admits("Linear", point), [point]
            measured = not self._config.needs_measurements or all(each in self._maxabs for each in needed)
            self._active[point] = admitted and measured
        return self._active[point]

    def _scale(self, maxabs: float, headroom: int, rounding: str) -> float:
        if rounding == "unit" or maxabs == 0:
            return 1.0
        least = maxabs * headroom / _LARGEST[self._scales_for]
        if rounding == "hw":
            allowed = _ALIGNED[self._scales_for]
            return next((scale for scale in allowed if scale >= least), allowed[-1])
        return 2.0 ** math.ceil(math.log2(least)) if rounding == "pow2" else least

    def _round_activation(self, point: str, x: Tensor) -> Tensor:
        if not self._rounds(point):
            return x
        scale = self.scales[point] = self._scale(self._maxabs.get(point, 0.0), 4, self._config.method.activations)
        return (nearest_e4m3(x.float() / scale, _LARGEST[self._card]) * scale).to(x.dtype)

    def _round_weights(self, prefix: str, block: nn.Module) -> None:
        for path, module in block.named_modules(prefix=prefix):
            for attribute, weight in list(module.named_parameters(recurse=False)):
                new = None if hasattr(weight, "is_rounded") else self._rounded(path, module, attribute, weight)
                if new is not None:
                    setattr(module, attribute, nn.Parameter(new, False))  # a new one, since the head may be tied
                    getattr(module, attribute).is_rounded = True

    def _rounded(self, path: str, module: nn.Module, attribute: str, weight: Tensor) -> Tensor | None:
        if weight.dim() == 3 and self._rounds(f"{path}.down_proj"):  # transformers 5's experts
            names, new = ("gate_proj", "up_proj") if attribute == "gate_up_proj" else (attribute,), weight.clone()
            in_turns = hasattr(module, "gate_up_proj_bias")  # gpt-oss has [in, out], and its two outputs alternate.
            for expert, own in enumerate(new):
                parts = [own.T[at :: len(names)] for at in range(len(names))] if in_turns else own.chunk(len(names))
                for name, part in zip(names, parts, strict=True):
                    part.copy_(self._round_weight(f"{path}.{expert}.{name}", part))
            return new
        is_linear = isinstance(module, nn.Linear) and attribute == "weight" and not path.endswith(NEVER_ROUNDED)
        return self._round_weight(path, weight) if is_linear and self._rounds(point_of(path)) else None

    def _round_weight(self, name: str, weight: Tensor) -> Tensor:
        method, by_row = self._config.method, weight.abs().amax(1).tolist()
        scales = [self._scale(size, 2, method.weights) for size in (by_row if method.per_channel else [max(by_row)])]
        # fp32's come first. Those of a later pass in bf16 may be of weights that were rounded twice.
        self.scales.setdefault(f"{name}.weight", max(scales))
        column = torch.tensor(scales)[:, None]
        return (nearest_e4m3(weight.float() / column, _LARGEST[self._card]) * column).to(weight.dtype)


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:6]
