"""Holding the names in a config's allowlist and blocklist to the model, so that none is ignored."""

import re
from collections.abc import Iterator

from gaudi_models.base.fp8_config import Fp8Config
from gaudi_models.errors import OptionError, spelling_hint
from gaudi_models.runtime.layers.attention_core import AttentionCore
from gaudi_models.runtime.layers.basic import Linear
from gaudi_models.runtime.layers.experts import PROJECTIONS, RoutedExperts
from gaudi_models.runtime.models.config import ModelConfig
from gaudi_models.runtime.models.decoder import Decoder
from gaudi_models.runtime.weights import stored_name

_ATTENTION_PARTS = ("k_cache", "v_cache", "matmul_qk", "matmul_av", "fused_scaled_dot_product_attention")
# optimum-habana and vllm-gaudi block these for many models at once. Nothing by such a name is quantised here.
_OF_OTHER_MODELS = ("k_b_proj", "kv_b_proj", "mamba", "visual", r"mlp\.gate\b")


def check_lists(config: Fp8Config, model: ModelConfig) -> None:
    if not (config.allowed.names or config.blocked.names):
        return
    paths = dict(_paths(model))
    quantizable = [path for path, can_be_quantized in paths.items() if can_be_quantized]
    unquantized = [name for path in paths.keys() - quantizable for name in (path, model.own_name(path))]
    for key, patterns in (("allowlist", config.allowed.names), ("blocklist", config.blocked.names)):
        for pattern in patterns:
            entry, matches = f"{config.source}: the {key} has the name {pattern!r}", re.compile(pattern).search
            if missed := [path for path in quantizable if matches(model.own_name(path)) and not matches(path)]:
                raise OptionError(f"{entry}, and {model.own_name(missed[0])} is called {missed[0]} here")
            harmless = key == "blocklist" and (pattern in _OF_OTHER_MODELS or any(map(matches, unquantized)))
            if not (harmless or any(map(matches, quantizable))):
                words = {word for path in quantizable for word in path.split(".")}
                raise OptionError(
                    f"{entry}, which matches no module of this model that FP8 applies to{spelling_hint(pattern, words)}"
                )


def _paths(model: ModelConfig) -> Iterator[tuple[str, bool]]:
    """Each path that a list may name, and whether FP8 can apply to it."""
    for path, module in Decoder(model).named_modules():
        name = stored_name(path)
        if isinstance(module, AttentionCore):
            yield from ((f"{name.removesuffix('.core')}.{part}", not module.stays_plain) for part in _ATTENTION_PARTS)
        elif isinstance(module, RoutedExperts):
            experts = range(len(module.gate_proj))
            yield from ((f"{name}.{expert}.{part}", True) for expert in experts for part in PROJECTIONS)
        elif not any(module.children()):
            yield name, isinstance(module, Linear) and not module.stays_plain
