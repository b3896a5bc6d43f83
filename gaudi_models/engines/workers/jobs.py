"""The work that a pool's ranks do. Arguments and results travel as JSON, by their annotations."""

import gc
import itertools
import json
import os
import pkgutil
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

from gaudi_models.base.options import RunOptions
from gaudi_models.base.request import Envelope, Request
from gaudi_models.base.traffic import Wave
from gaudi_models.engines import protocol
from gaudi_models.engines.measures import Answers, Measured, answers_from, measured_from
from gaudi_models.engines.protocol import Engine, Exchange, ForcedRequest, Fp8Use, GeneratedRow, Observation, Profile
from gaudi_models.engines.registry import engine_class, identity_of
from gaudi_models.errors import require_extra
from gaudi_models.inputs.eval_card import EvalCard
from gaudi_models.inputs.text import encode, load_tokenizer, render_chat
from gaudi_models.runtime.backends.base import Backend
from gaudi_models.runtime.opening import open_backend

_EVAL_BATCH_SIZE, _SERVED_BATCH_SIZE = 8, 64

# Given the engine and a request's index, it returns the context in which that request is served.
Around = Callable[[Engine, int], AbstractContextManager[Any]]


@dataclass(frozen=True)
class Setup(protocol.Setup):
    fault: str | None = None  # a model loaded under a planted fault serves no other case

    def from_anywhere(self) -> "Setup":
        """Returns it with absolute paths, for ranks that run in another folder."""
        options, fp8 = self.options, self.options.fp8
        fp8 = replace(fp8, stats_path=os.path.abspath(fp8.stats_path)) if fp8 and fp8.stats_path else fp8
        options = replace(options, adapter=options.adapter and os.path.abspath(options.adapter), fp8=fp8)
        return replace(self, folder=os.path.abspath(self.folder), options=options)


@dataclass(frozen=True)
class Served:
    device: str
    notes: list[str]
    observations: list[Observation]
    fp8: Fp8Use | None = None

    @classmethod
    def by(cls, engine: Engine, observations: list[Observation]) -> "Served":
        return cls(engine.describe(), engine.notes(), observations, engine.fp8_use())


@dataclass(frozen=True)
class Generated:
    device: str
    notes: list[str]
    answers: list[list[GeneratedRow]]
    counted: list[Observation] = field(default_factory=list)  # for each request, from an engine that counts


class _Loaded:
    """The last engine. Cases are ordered so that the next one mostly wants the same weights."""

    def __init__(self) -> None:
        self.setup: Setup | None = None
        self.engine: Engine | None = None

    def new_engine(self, setup: Setup) -> Engine:
        def weights(setup: Setup) -> tuple[object, ...]:
            options = setup.options
            fp8 = options.quantizes and options  # many options shape it
            path = options.device == "cpu" and (options.graphs, options.compile)  # It decides how weights are packed.
            return setup.engine, setup.folder, options.dtype, options.adapter, setup.fault, fp8, path

        same = self.setup and weights(self.setup) == weights(setup)
        model = self.engine.spare_model() if same and self.engine else None
        self.drop()
        open_engine: Callable[..., Engine] = engine_class(setup.engine.name).open
        self.engine = open_engine(setup) if model is None else open_engine(setup, model)
        self.setup = setup
        return self.engine

    def warm_engine(self, setup: Setup) -> Engine:
        return self.engine if self.engine and self.setup == setup else self.new_engine(setup)

    def drop(self) -> None:
        """Graphs and their runner refer to each other, and hold the weights and caches on the device."""
        engine, self.engine = self.engine, None
        # Collecting takes as long as a tiny case, so an engine that counts its graphs and has none is spared it.
        in_cycles = engine is not None and not (
            engine.keeps_counts and engine.backend and not engine.backend.graph_count
        )
        del engine
        if in_cycles:
            gc.collect()


loaded = _Loaded()


def serve_forced(setup: Setup, forced: list[ForcedRequest]) -> Served:
    return observe_all(setup, forced)


def serve_unforced(setup: Setup, requests: list[Request]) -> Generated:
    return generate_all(setup, requests)


def _nothing_around(engine: Engine, index: int) -> AbstractContextManager[Any]:
    return nullcontext()


def observe_all(setup: Setup, forced: Sequence[ForcedRequest], around: Around = _nothing_around) -> Served:
    """Serves all the requests on one live model."""
    engine, observations = loaded.new_engine(setup), []
    for index in warmed(engine, [each.request for each in forced]):
        with around(engine, index):
            observations.append(engine.observe(forced[index]))
    return Served.by(engine, observations)


def generate_all(setup: Setup, requests: Sequence[Request], around: Around = _nothing_around) -> Generated:
    """Serves all the requests on one live model."""
    engine, answers, counted = loaded.new_engine(setup), [], []
    for index in warmed(engine, requests):
        with around(engine, index):
            rows, observation = engine.generate_counted(requests[index])
            answers.append(rows)
            counted += [observation] if observation else []
    return Generated(engine.describe(), engine.notes(), answers, counted)


def serve_freely(setup: Setup, request: Request) -> list[list[int]]:
    return [row.token_ids for row in loaded.warm_engine(setup).generate(request)]


def profile_server(setup: Setup) -> Profile:
    return loaded.warm_engine(setup).profile()


def send_traffic(setup: Setup, waves: list[Wave]) -> Exchange:
    return loaded.warm_engine(setup).send(waves)


def measure_for_fp8(setup: Setup, forced: ForcedRequest) -> dict[str, float]:
    """Returns the largest value at each point that FP8 rounds. The model keeps its hooks, so it is dropped."""
    from gaudi_models.runtime.quant.meter import Meter

    engine: Any = loaded.new_engine(setup)
    try:
        meter = Meter(engine.model)
        engine.observe(forced)
        return meter.result(engine.group)
    finally:
        loaded.drop()


def name_the_card(options: RunOptions) -> str:
    return open_backend(options).fp8_card


def render_prompts(setup: Setup, conversations: list[list[dict[str, str]]]) -> list[list[int]]:
    """Prompt ids as `generate --chat_template` makes them."""
    tokenizer = load_tokenizer(setup.checkpoint())
    return [encode(tokenizer, render_chat(tokenizer, messages), templated=True) for messages in conversations]


def run_contract(options: RunOptions, test: str, parameters: str) -> tuple[str, str]:
    """The device, and the traceback if the test failed. A failure is an answer, so the pool lives on."""
    import pytest

    loaded.drop()
    backend = open_backend(options)
    try:
        pkgutil.resolve_name(test)(card=backend, **json.loads(parameters))
    except (Exception, pytest.fail.Exception):
        return backend.describe(), traceback.format_exc()
    return backend.describe(), ""


def evaluate(
    setup: Setup, names: list[str], rows: int, shots: int | None, data_folder: str | None
) -> tuple[str, Answers]:
    device, results = _evaluated(setup, names, data_folder, {"limit": rows, "num_fewshot": shots})
    return device, answers_from(results["samples"]) if results else {}  # lm-eval answers on the first rank alone


def evaluate_card(setup: Setup, card: EvalCard, data_folder: str | None) -> tuple[str, dict[str, Measured]]:
    asked, model = card.prompting | {"limit": card.rows}, {"template_arguments": card.template_arguments}
    device, results = _evaluated(setup, list(card.tasks), data_folder, asked, max_length=card.max_length, **model)
    return device, measured_from(results) if results else {}


def _evaluated(
    setup: Setup, names: list[str], data_folder: str | None, asked: dict[str, Any], **settings: Any
) -> tuple[str, Any]:
    """`asked` is for lm-eval, and `settings` are for its model."""
    require_extra("eval", f"lm-eval in the engine's environment ({sys.executable})")
    from gaudi_models.engines.evaluation import GaudiModelsLM
    from gaudi_models.inputs.tasks import evaluate, load_tasks

    tasks, manager = load_tasks(names, data_folder, needs_examples=bool(asked["num_fewshot"]))
    engine, checkpoint = loaded.new_engine(setup), setup.checkpoint()
    batch_size = _SERVED_BATCH_SIZE if engine.takes_traffic else _EVAL_BATCH_SIZE
    model = GaudiModelsLM(engine, checkpoint, load_tokenizer(checkpoint), batch_size, **settings)
    return engine.describe(), evaluate(model, tasks, manager, bootstrap_iters=0, **asked)


def software_of(engine: Engine, setup: Setup) -> dict[str, str]:
    """Returns the versions and the engine's identity, which key its thresholds together with the device."""
    versions, identity = (
        engine.backend.software() if isinstance(engine.backend, Backend) else {},
        identity_of(setup.engine),
    )
    return versions | ({"engine": identity} if identity else {})


def warmed(engine: Engine, requests: Sequence[Request]) -> Iterator[int]:
    """Each request's index, after its warm-up. The engine learns batch size and lengths, never the requests."""

    def kind(numbered: tuple[int, Request]) -> tuple[Any, ...]:
        _, request = numbered
        stop_count = 0 if request.follows_the_model else len(request.stop_token_ids)
        return len(request.prompts), request.search, request.penalties, stop_count

    for (batch_size, *way), group in itertools.groupby(enumerate(requests), kind):
        alike = dict(group)
        widest = max(request.prompt_width for request in alike.values())
        envelope = Envelope(batch_size, widest, max(request.max_new_tokens for request in alike.values()), *way)
        engine.warm_up(envelope, list(dict.fromkeys(request.sampling for request in alike.values())))
        yield from alike
