"""Engines by name: ours, and those that other packages announce."""

import pkgutil
from dataclasses import dataclass, fields, replace
from importlib.metadata import entry_points
from typing import Any

from gaudi_models.engines.protocol import NATIVE, Engine, EngineChoice, Setup
from gaudi_models.errors import OptionError, first_line

ENTRY_POINT_GROUP = "gaudi_models.engines"
SERVER, VLLM = "openai", "vllm"
BUILT_IN = {
    NATIVE: "gaudi_models.engines.native.engine:NativeEngine",
    "optimum-habana": "gaudi_models.engines.optimum_habana:OptimumHabanaEngine",
    "transformers": "gaudi_models.engines.stock:StockEngine",
    SERVER: "gaudi_models.engines.serving.engine:ServerEngine",
    VLLM: "gaudi_models.engines.serving.vllm:VllmEngine",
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
    takes_min_p: bool = True
    shows_draws: bool = True
    takes_adapters: bool = True
    takes_embeddings: bool = True
    splits_batches: bool = True
    rounds_to_fp8: bool = True
    renders_prompts: bool = True
    keeps_counts: bool = True
    can_train: bool = True
    can_segment: bool = True
    loads_checkpoints: bool = True
    takes_traffic: bool = False
    starts_a_server: bool = False
    can_score: bool = True  # whether it has its own `score`, or can be given tokens
    times_itself: bool = True  # whether it has its own `time`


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


def abilities_of(choice: EngineChoice) -> Capabilities:
    """Returns what holds for every case, so no checkpoint is needed."""
    kind = engine_class(choice.name)
    derived: dict[str, Any] = {
        "cannot": None,
        "can_score": kind.forces_greedy or kind.score is not Engine.score,
        "times_itself": kind.time is not Engine.time,
    }
    declared = {field.name: getattr(kind, field.name) for field in fields(Capabilities) if field.name not in derived}
    return Capabilities(**declared | derived)


def identity_of(choice: EngineChoice) -> str:
    """Returns the engine's name and its `identity`. It is empty for this package's, whose stored keys have neither."""
    return "" if choice.name == NATIVE else f"{choice.name} {engine_class(choice.name).identity(choice)}".strip()


def declare(setup: Setup) -> Capabilities:
    return replace(abilities_of(setup.engine), cannot=engine_class(setup.engine.name).cannot(setup))
