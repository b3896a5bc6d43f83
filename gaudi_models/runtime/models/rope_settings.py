"""The rotary settings of a config.json, in the spellings of transformers 4 and 5."""

import functools
import logging
import math
from dataclasses import replace

from gaudi_models.inputs.settings import Settings
from gaudi_models.runtime.models.config import RopeConfig

logger = logging.getLogger(__name__)

_KINDS = ("default", "linear", "dynamic", "llama3", "yarn", "longrope")
_KEYS = {
    *("rope_type", "type", "rope_theta", "factor", "original_max_position_embeddings", "partial_rotary_factor"),
    *("low_freq_factor", "high_freq_factor", "short_factor", "long_factor"),
    *("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
}


def rope_settings(settings: Settings) -> Settings:
    key = "rope_scaling" if settings.values.get("rope_scaling") else "rope_parameters"
    return Settings(settings.values.get(key) or {}, f"{settings.source}, {key}")


def read_rope(settings: Settings, head_dim: int, may_be_partial: bool = False) -> RopeConfig:
    """With `may_be_partial`, the settings say which share of a head turns."""
    rope, positions = rope_settings(settings), settings.integer("max_position_embeddings")
    kind = rope.choice("rope_type" if rope.has("rope_type") else "type", _KINDS, "default")
    if unknown := sorted(filter(rope.has, rope.values.keys() - _KEYS)):
        _warn_once(f"{rope.source}: neither transformers nor this package acts on {', '.join(unknown)}")
    theta = rope.number("rope_theta", settings.number("rope_theta", 10000.0))
    config = RopeConfig(kind, theta, positions, _width(settings, rope, head_dim, may_be_partial))
    if kind == "default":
        return config
    if kind in ("linear", "dynamic"):
        return replace(config, factor=rope.number("factor"))

    original = "original_max_position_embeddings"
    config = replace(config, trained_positions=settings.integer(original, rope.integer(original, positions), 2))
    if kind == "llama3":
        low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
        return replace(config, factor=rope.number("factor"), low_freq_factor=low, high_freq_factor=high)
    config = replace(config, factor=rope.number("factor", positions / config.trained_positions))
    return _read_yarn(rope, config) if kind == "yarn" else _read_longrope(rope, config)


def yarn_sharpening(factor: float, strength: float) -> float:
    return 1 + 0.1 * strength * math.log(max(factor, 1))


def _width(settings: Settings, rope: Settings, head_dim: int, may_be_partial: bool) -> int:
    key = "partial_rotary_factor"
    place = rope if rope.has(key) else settings
    if not may_be_partial:
        place.refuse(key, harmless=1)
    if (width := int(head_dim * place.share(key, 1))) % 2 or not width:
        raise place.error(key, f"turns {width} of a head's {head_dim} values, and they turn in pairs")
    return width


def _read_yarn(rope: Settings, config: RopeConfig) -> RopeConfig:
    implied = yarn_sharpening(config.factor, 1)
    if rope.values.get("mscale") and rope.values.get("mscale_all_dim"):
        own, of_all = (yarn_sharpening(config.factor, rope.number(key)) for key in ("mscale", "mscale_all_dim"))
        implied = own / of_all
    return replace(
        config,
        beta_fast=rope.number("beta_fast") if rope.values.get("beta_fast") else config.beta_fast,
        beta_slow=rope.number("beta_slow") if rope.values.get("beta_slow") else config.beta_slow,
        truncate=rope.flag("truncate", True),
        attention_factor=rope.number("attention_factor", implied),
    )


def _read_longrope(rope: Settings, config: RopeConfig) -> RopeConfig:
    def slowings(key: str) -> tuple[float, ...]:
        values = rope.values.get(key)
        is_list = isinstance(values, list) and all(type(each) in (int, float) and each > 0 for each in values)
        if not is_list or len(rope.values[key]) != config.width // 2:
            raise rope.error(key, f"must be a list of {config.width // 2} positive numbers")
        return tuple(map(float, rope.values[key]))

    implied = math.sqrt(1 + math.log(max(config.factor, 1)) / math.log(config.trained_positions))
    return replace(
        config,
        short_factors=slowings("short_factor"),
        long_factors=slowings("long_factor"),
        attention_factor=rope.number("attention_factor", implied),
    )


@functools.cache
def _warn_once(message: str) -> None:
    logger.warning(message)
