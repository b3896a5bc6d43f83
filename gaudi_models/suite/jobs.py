"""The work that a pool's ranks do. Each job takes one record and returns one, by way of JSON."""

import functools
import gc
import itertools
import json
import operator
import pkgutil
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, replace
from pathlib import Path

import torch

from gaudi_models.backends.base import Backend
from gaudi_models.checkpoint import Checkpoint
from gaudi_models.engines.native import NativeEngine, open_backend
from gaudi_models.engines.protocol import ForcedRequest, Observation
from gaudi_models.generation.text import encode, load_tokenizer, render_chat
from gaudi_models.options import Envelope, Request, RunOptions
from gaudi_models.suite.gates.counts import Traffic
from gaudi_models.suite.gates.scores import Answers, answers_from
from gaudi_models.suite.gates.throughput import Timing

_EVAL_BATCH_SIZE = 8


@dataclass(frozen=True)
class Setup:
    folder: str
    options: RunOptions
    plant: str | None = None  # a model loaded under a planted fault serves no other case


@dataclass(frozen=True)
class Served:
    device: str
    notes: list[str]
    observations: list[Observation]


@dataclass(frozen=True)
class Timed:
    device: str
    software: dict[str, str]
    runs: list[Timing]


class _Loaded:
    """The last engine. Cases are ordered so that the next one mostly wants the same weights."""

    def __init__(self) -> None:
        self.setup: Setup | None = None
        self.engine: NativeEngine | None = None

    def new_engine(self, setup: Setup) -> NativeEngine:
        def weights(setup: Setup) -> tuple[object, ...]:
            return setup.folder, setup.options.dtype, setup.plant

        model = self.engine.model if self.engine and self.setup and weights(self.setup) == weights(setup) else None
        had_graphs, self.engine = self.engine and self.engine.backend.graph_count, None
        if had_graphs:
            gc.collect()  # graphs and their runner refer to each other, and hold the weights and caches on the device
        self.engine, self.setup = NativeEngine(Checkpoint(Path(setup.folder)), setup.options, model), setup
        return self.engine

    def warm_engine(self, setup: Setup) -> NativeEngine:
        return self.engine if self.engine and self.setup == setup else self.new_engine(setup)


_loaded = _Loaded()


def serve_forced(order: tuple[Setup, list[ForcedRequest]]) -> Served:
    """All the requests on one live model."""
    setup, requests = order
    engine = _loaded.new_engine(setup)
    observations = []
    for _, group in itertools.groupby(requests, lambda forced: len(forced.request.prompts)):
        alike = list(group)
        _warm_up(engine, [forced.request for forced in alike])
        observations += [engine.observe(forced) for forced in alike]
    return Served(engine.backend.describe(), engine.backend.notes(), observations)


def serve_freely(order: tuple[Setup, Request]) -> list[list[int]]:
    setup, request = order
    return _loaded.warm_engine(setup).generator.generate(request).token_ids


def render_prompts(order: tuple[str, list[list[dict[str, str]]]]) -> list[list[int]]:
    """Prompt ids as `generate --chat_template` makes them."""
    folder, conversations = order
    tokenizer = load_tokenizer(Checkpoint(Path(folder)))
    return [encode(tokenizer, render_chat(tokenizer, messages), templated=True) for messages in conversations]


def time_runs(order: tuple[Setup, Request, int]) -> Timed:
    setup, request, count = order
    engine = _loaded.warm_engine(setup)
    probe = _probe(engine.backend)
    runs = []
    for _ in range(count + 1):
        generation = engine.generator.generate(request)
        runs.append(Timing(generation.first_token_seconds, generation.decode_seconds / (generation.steps - 1), probe()))
    return Timed(engine.backend.describe(), engine.backend.software(), runs[1:])  # the first run warms up


def count_traffic(order: tuple[Setup, Request]) -> Traffic:
    """On the emulated card alone."""
    from gaudi_models.emulator.card import CARD

    setup, request = order
    engine, before = _loaded.warm_engine(setup), replace(CARD.tally)
    steps = engine.generator.generate(request).steps
    return Traffic(engine.backend.describe(), steps, *map(operator.sub, astuple(CARD.tally), astuple(before)))


def run_contract(order: tuple[RunOptions, str, str]) -> tuple[str, str]:
    """The device, and the traceback if the test failed. A failure is an answer, so the pool lives on."""
    import pytest

    options, test, parameters = order
    _loaded.engine = None
    backend = open_backend(options)
    try:
        pkgutil.resolve_name(test)(card=backend, **json.loads(parameters))
    except (Exception, pytest.fail.Exception):
        return backend.describe(), traceback.format_exc()
    return backend.describe(), ""


def evaluate(order: tuple[Setup, list[str], int, str | None]) -> tuple[str, Answers]:
    from lm_eval import simple_evaluate

    from gaudi_models.evaluation.model import GaudiModelsLM
    from gaudi_models.evaluation.tasks import load_tasks

    setup, names, rows, data_folder = order
    tasks, manager = load_tasks(names, data_folder)
    engine = _loaded.new_engine(setup)
    model = GaudiModelsLM(engine.generator, engine.checkpoint, load_tokenizer(engine.checkpoint), _EVAL_BATCH_SIZE)
    results = simple_evaluate(model, tasks=tasks, task_manager=manager, limit=rows, bootstrap_iters=0)
    answers = answers_from(results["samples"]) if results else {}  # lm-eval answers on the first rank alone
    return engine.backend.describe(), answers


def _warm_up(engine: NativeEngine, requests: Sequence[Request]) -> None:
    """The engine learns the batch size and the range of lengths, never the requests."""
    envelope = Envelope(
        batch_size=len(requests[0].prompts),
        prompt_width=max(request.prompt_width for request in requests),
        max_new_tokens=max(request.max_new_tokens for request in requests),
    )
    engine.generator.warm_up(envelope, list(dict.fromkeys(request.sampling for request in requests)))


@functools.lru_cache(maxsize=1)
def _probe(backend: Backend) -> Callable[[], float]:
    """Times plain torch at the two things a model does: streaming weights, and multiplying matrices."""
    weights = [torch.full((2048, 2048), 1 / 2048, device=backend.device) for _ in range(16)]
    inputs = [torch.ones(rows, 2048, device=backend.device) for rows in (1, 1, 1, 1, 64)]

    def probe() -> float:
        backend.synchronize()
        started = time.perf_counter()
        for x in inputs:
            for weight in weights:
                x = x @ weight
            backend.flush()
        backend.synchronize()
        return time.perf_counter() - started

    return probe
