"""What a server says of itself, before any completion is asked of it."""

import contextlib
import json
import re
from typing import Any

from pydantic import BaseModel, ValidationError

from gaudi_models.engines.protocol import Profile
from gaudi_models.engines.serving.connection import Connection
from gaudi_models.engines.serving.metrics import read_metrics
from gaudi_models.errors import GaudiModelsError, OptionError

_LEAST_ON_GAUDI = (0, 17, 1)
_NAME_LENGTH = 100


class _Model(BaseModel):
    id: str
    owned_by: str | None = None
    root: str | None = None
    parent: str | None = None  # An adapter has one.
    max_model_len: int | None = None


class _Models(BaseModel):
    data: list[_Model]


def stated_profile(connection: Connection) -> Profile:
    """Returns a profile with no features yet."""
    server, models = connection.server, _models(connection)
    if not server.model and len(names := [each.id for each in models if not each.parent]) != 1:
        listed = connection.quote(", ".join(names))
        raise OptionError(f"{server.base_url} lists the models {listed}; name one with --served-model")
    model = next((each for each in models if each.id == (server.model or names[0])), _Model(id=server.model))
    metrics, props = read_metrics(connection), _object(connection.look_at("/props"))
    is_vllm = model.owned_by == "vllm" or bool(metrics.settings)
    version = _object(connection.look_at("/version")).get("version") or props.get("build_info")
    kind = "vLLM" if is_vllm else "llama.cpp" if "build_info" in props else "a server of version"
    slot = _object(props.get("default_generation_settings")).get("n_ctx")
    block_size, caches_prefixes = metrics.number("block_size"), metrics.settings.get("enable_prefix_caching")
    return Profile(
        model.id,
        software=f"{kind} {str(version)[:_NAME_LENGTH]}" if version else "",
        is_vllm=is_vllm,
        context=model.max_model_len or (slot if isinstance(slot, int) else 0),
        block_size=block_size,
        cache_tokens=block_size * metrics.number("num_gpu_blocks"),
        cache_dtype=metrics.settings.get("cache_dtype", ""),
        caches_prefixes=caches_prefixes == "True" if caches_prefixes else None,
        token_budget=server.token_budget,
        adapters={each.id: each.root or "" for each in models if each.parent and not model.parent},
    )


def identity_of(profile: Profile, base_url: str) -> str:
    """A server keeps its identity when it moves, unless its address is all that is known of it."""
    settings = (
        f"blocks of {profile.block_size}" if profile.block_size else "",
        f"{profile.cache_dtype} cache" if profile.cache_dtype not in ("", "auto") else "",
        "prefix caching" if profile.caches_prefixes else "",
    )
    software = profile.software or f"the server at {base_url}"
    return ", ".join([f"{software} with {profile.model}" if profile.model else software, *filter(None, settings)])


def require_logprobs(profile: Profile) -> None:
    """vllm-gaudi runs on a vLLM that is built for no device, whose version says `empty`."""
    found = re.fullmatch(r"vLLM (\d+)\.(\d+)(?:\.(\d+))?.*empty", profile.software)
    version = tuple(int(each or 0) for each in found.groups()) if found else _LEAST_ON_GAUDI
    if (0, 2) < version < _LEAST_ON_GAUDI:  # A clone with no tags calls itself 0.1.
        raise GaudiModelsError(
            f"{profile.software}: vllm-gaudi gives log-probabilities from {'.'.join(map(str, _LEAST_ON_GAUDI))} on, "
            "and asking an older one can bring it down, so nothing was sent; upgrade it"
        )


def _models(connection: Connection) -> list[_Model]:
    """A server whose model is named needs no list."""
    listing = _object(connection.look_at("/v1/models")) if connection.server.model else connection.ask("models")
    with contextlib.suppress(ValidationError):
        return _Models.model_validate(listing).data
    return []


def _object(value: Any) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        value = json.loads(value) if isinstance(value, str) else value
    return value if isinstance(value, dict) else {}
