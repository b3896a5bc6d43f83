"""Engines by name: ours, and those that other packages announce."""

import pkgutil
from dataclasses import dataclass, fields
from importlib.metadata import entry_points

from gaudi_models.engines.protocol import NATIVE, Engine, Setup
from gaudi_models.errors import OptionError, first_line

ENTRY_POINT_GROUP = "gaudi_models.engines"
SERVER = "openai"
BUILT_IN = {
    NATIVE: "gaudi_models.engines.native.engine:NativeEngine",
    "optimum-habana": "gaudi_models.engines.optimum_habana:OptimumHabanaEngine",
    "transformers": "gaudi_models.engines.stock:StockEngine",
    SERVER: "gaudi_models.engines.server:ServerEngine",
}


@dataclass(frozen=True)
class Capabilities:
    """What an engine says of one case before any rank starts. `Engine` explains the fields."""

    cannot: str | None = None
    forces_greedy: bool = True
    forces_sampled: bool = True
    can_sample: bool = True
    takes_stop_tokens: bool = True
    reports_raw_logprobs: bool = True
    can_search: bool = True
    takes_adapters: bool = True
    takes_embeddings: bool = True
    splits_batches: bool = True
    rounds_to_fp8: bool = True
    renders_prompts: bool = True
    can_train: bool = True
    can_segment: bool = True


def require_known(name: str) -> str:
    """Where the engine's class is, as `module:Class`. Nothing is imported."""
    known = {entry.name: entry.value for entry in entry_points(group=ENTRY_POINT_GROUP)} | BUILT_IN
    if name not in known:
        raise OptionError(f"--engine: there is no engine named {name!r}; installed are {', '.join(sorted(known))}")
    return known[name]


def engine_class(name: str) -> type[Engine]:
    place = require_known(name)
    try:
        found = pkgutil.resolve_name(place)
    except Exception as error:  # another package's module may raise anything
        raise OptionError(f"--engine {name}: cannot import {place} ({first_line(error)})") from error
    if not (isinstance(found, type) and issubclass(found, Engine)):
        raise OptionError(f"--engine {name}: {place} is not a subclass of gaudi_models.engines.Engine")
    return found


def declare(setup: Setup) -> Capabilities:
    kind = engine_class(setup.engine.name)
    abilities = {field.name: getattr(kind, field.name) for field in fields(Capabilities) if field.name != "cannot"}
    return Capabilities(kind.cannot(setup), **abilities)
