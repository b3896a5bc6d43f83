"""Reading vLLM's /metrics."""

import contextlib
from collections import defaultdict
from dataclasses import dataclass, field

from prometheus_client.parser import text_string_to_metric_families

from gaudi_models.engines.protocol import Counters
from gaudi_models.engines.serving.connection import Connection

_COUNTERS = {
    "vllm:prefix_cache_hits_total": "cache_hits",
    "vllm:num_preemptions_total": "preemptions",
    "vllm:generation_tokens_total": "new_tokens",
    "vllm:iteration_tokens_total_count": "steps",
}
_SETTINGS, _USAGE = "vllm:cache_config_info", ("vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc")


@dataclass(frozen=True)
class Metrics:
    counts: dict[str, float] = field(default_factory=dict)  # by the field of `Counters`
    cache_usage: float = 0.0  # as a share
    settings: dict[str, str] = field(default_factory=dict)  # of the cache

    def since(self, earlier: "Metrics") -> Counters:
        shared = self.counts.keys() & earlier.counts.keys()
        return Counters(**{name: round(self.counts[name] - earlier.counts[name]) for name in shared})

    def number(self, setting: str) -> int:
        return int(value) if (value := self.settings.get(setting, "")).isdecimal() else 0


def read_metrics(connection: Connection) -> Metrics:
    """They are empty for a server that has none."""
    wanted = (*_COUNTERS, _SETTINGS, *_USAGE)
    lines = [line for line in connection.look_at("/metrics").splitlines() if line.startswith(wanted)]
    with contextlib.suppress(ValueError):
        samples = [each for family in text_string_to_metric_families("\n".join(lines)) for each in family.samples]
        counts: dict[str, float] = defaultdict(float)
        for sample in (each for each in samples if each.name in _COUNTERS):
            counts[_COUNTERS[sample.name]] += sample.value  # Each engine of a data-parallel server has its own.
        usage = max((each.value for each in samples if each.name in _USAGE), default=0.0)
        return Metrics(dict(counts), usage, next((each.labels for each in samples if each.name == _SETTINGS), {}))
    return Metrics()
