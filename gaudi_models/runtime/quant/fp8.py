"""The FP8 pass. Scales are those of whole tensors, so the result does not depend on the number of ranks."""

import torch
from torch import Tensor, nn

from gaudi_models.base.fp8_config import FP8_LIMITS, Fp8Config
from gaudi_models.errors import GaudiModelsError
from gaudi_models.inputs.measurements import how_to_measure, read_measurements
from gaudi_models.runtime.backends.base import Backend
from gaudi_models.runtime.backends.fp8 import Scaled, rounded
from gaudi_models.runtime.layers.attention_core import AttentionCore
from gaudi_models.runtime.layers.basic import Linear
from gaudi_models.runtime.layers.experts import PROJECTIONS, RoutedExperts
from gaudi_models.runtime.parallel.group import RankGroup
from gaudi_models.runtime.quant.base import ListedExperts, QuantizingPass
from gaudi_models.runtime.quant.fp8_modules import Fp8CacheCore, Fp8Linear, Fp8MatmulCore, Quantizer
from gaudi_models.runtime.quant.scales import ACTIVATION_BACKOFF, WEIGHT_BACKOFF, scale_of
from gaudi_models.runtime.weights import WeightReader


class Fp8Pass(QuantizingPass):
    def __init__(self, reader: WeightReader, backend: Backend, group: RankGroup, config: Fp8Config) -> None:
        super().__init__(reader, backend)
        self._group, self._config = group, config
        self._card = "gaudi2" if config.gaudi2_scales else backend.fp8_card
        self._maxabs: dict[str, float] | None = None
        if config.needs_measurements:
            self._maxabs = read_measurements(config, reader.checkpoint, backend.options.adapter).maxabs

    def replace(self, name: str, module: nn.Module) -> nn.Module | None:
        if isinstance(module, AttentionCore) and not module.stays_plain:
            return self._attention(name.removesuffix(".core"))
        if isinstance(module, RoutedExperts):
            return self._experts(name, module)
        if isinstance(module, Linear) and not module.stays_plain and self._config.admits("Linear", name):
            return self._linear(name, module) if self._measured(name) else None
        return None

    def _linear(self, name: str, linear: Linear) -> Fp8Linear:
        weight = self.reader.read(f"{name}.weight", linear.weight)[None]
        [scaled] = self._weights(weight, splits_inputs=self.reader.share_of(linear.weight).dim == 1)
        return Fp8Linear(name, scaled, self.bias_of(name, linear), self._quantizer(name))

    def _experts(self, name: str, experts: RoutedExperts) -> ListedExperts | None:
        paths = [f"{name}.{expert}.{each}" for expert in range(len(experts.gate_proj)) for each in PROJECTIONS]
        if not (self._config.admits("Linear", *paths) and self._measured(*(f"{name}.{each}" for each in PROJECTIONS))):
            return None

        def linears(projection: str) -> list[Fp8Linear]:
            stacked = self.reader.read(f"{name}.{projection}", getattr(experts, projection))
            weights = self._weights(stacked, splits_inputs=projection == "down_proj")
            return [
                Fp8Linear(f"{name}.{expert}.{projection}", weight, bias, self._quantizer(f"{name}.{projection}"))
                for expert, (weight, bias) in enumerate(
                    zip(weights, self.biases_of(name, experts, projection), strict=True)
                )
            ]

        return ListedExperts(experts.activation, *map(linears, PROJECTIONS))

    def _attention(self, name: str) -> AttentionCore | None:
        cached = self._config.admits("KVCache", f"{name}.k_cache", f"{name}.v_cache")
        multiplies = self.backend.options.rounds_attention(name)
        queries, keys, values = (f"{name}.{point}" for point in ("queries", "keys", "values"))
        needed = [queries, keys, values] if multiplies else [keys, values]
        if not ((cached or multiplies) and self._measured(*needed)):
            return None
        if not multiplies:
            return Fp8CacheCore(self._quantizer(keys), self._quantizer(values))
        return Fp8MatmulCore(self._quantizer(queries), self._quantizer(keys), self._quantizer(values), cached)

    def _measured(self, *points: str) -> bool:
        missing = [point for point in points if self._maxabs is not None and point not in self._maxabs]
        if missing and not self._config.skips_unmeasured:
            files = f"{self._config.stats_path}_*.json"
            raise GaudiModelsError(f"{files} has no measurement of {missing[0]}: {how_to_measure(self._config)}")
        return not missing

    def _quantizer(self, point: str) -> Quantizer:
        size = torch.tensor((self._maxabs or {}).get(point, 0.0), dtype=torch.float64)
        scale = scale_of(size, ACTIVATION_BACKOFF, self._config.method.activations, self._card)
        return Quantizer(point, scale.to(self.backend.device))

    def _weights(self, stacked: Tensor, splits_inputs: bool) -> list[Scaled]:
        """From this rank's share [count, out, in] of one or more weights."""
        method, device = self._config.method, self.backend.device
        sizes = stacked.abs().amax(2).float()
        sizes = sizes if method.per_channel else sizes.amax(1)
        if self._group.size > 1 and (splits_inputs or not method.per_channel):
            sizes = self._group.largest(sizes.to(device)).cpu()
        scales, limit = scale_of(sizes, WEIGHT_BACKOFF, method.weights, self._card), FP8_LIMITS[self.backend.fp8_card]
        return [
            Scaled(rounded(weight, scale[..., None], limit).to(device), scale.clone().to(device))
            for weight, scale in zip(stacked, scales, strict=True)
        ]
