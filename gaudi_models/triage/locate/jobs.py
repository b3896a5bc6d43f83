"""What the ranks do for `locate`: the suite's own jobs, with hooks around one request."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import nn

from gaudi_models.base.request import Request
from gaudi_models.engines.native.engine import NativeEngine
from gaudi_models.engines.protocol import Engine, ForcedRequest
from gaudi_models.engines.workers.jobs import Generated, Served, Setup, generate_all, loaded, observe_all
from gaudi_models.errors import GaudiModelsError
from gaudi_models.runtime.layers.step import StepInputs
from gaudi_models.triage.hooks import Hooks
from gaudi_models.triage.locate.alignment import RequestRows
from gaudi_models.triage.locate.inner_taps import note_our_attention
from gaudi_models.triage.locate.readout import Query, read_weights
from gaudi_models.triage.locate.recorder import Recorder
from gaudi_models.triage.locate.taps import Taps


@dataclass(frozen=True)
class Watch:
    request: int
    kept: dict[int, list[int]]  # by row: positions
    folder: str
    query: Query | None = None  # if set, only this query's attention weights are wanted

    def path(self, rank: int) -> Path:
        return Path(self.folder) / f"rank{rank}.safetensors"


def serve_forced(setup: Setup, forced: list[ForcedRequest], watch: Watch) -> Served:
    return observe_all(setup, forced, partial(_watched, watch, forced[watch.request].request))


def serve_unforced(setup: Setup, requests: list[Request], watch: Watch) -> Generated:
    return generate_all(setup, requests, partial(_watched, watch, requests[watch.request]))


def score_prompts(setup: Setup, request: Request, watch: Watch) -> bool:
    """Through the path that lm-eval takes."""
    engine, width = loaded.new_engine(setup), request.prompt_width
    if not isinstance(engine, NativeEngine):
        raise GaudiModelsError("its scoring is not followed")
    padding = [width - len(prompt) for prompt in request.prompts]
    tokens = [[request.pad_token_id] * count + prompt for count, prompt in zip(padding, request.prompts, strict=True)]
    upload = engine.backend.upload
    with torch.no_grad(), _watched(watch, request, engine, watch.request):
        engine.generator.runner.score(StepInputs(upload(tokens), upload(padding), upload([width - 1])), 1)
    return True


@contextlib.contextmanager
def _watched(watch: Watch, request: Request, engine: Engine, index: int) -> Iterator[None]:
    if index != watch.request:
        yield
        return
    if not isinstance(model := getattr(engine, "model", None), nn.Module):
        raise GaudiModelsError("it has no torch module as its `model`")
    rows = RequestRows(request)
    recorder = Recorder(rows, {row: set(positions) for row, positions in watch.kept.items()})
    with Hooks() as hooks:
        taps = Taps(model, recorder, hooks)
        if watch.query:
            read_weights(watch.query, taps)
        else:
            taps.note_everything()
            taps.note_own_routers()
            if isinstance(engine, NativeEngine):
                note_our_attention(taps, model, rows)
        yield
    recorder.save(watch.path(int(os.environ["RANK"])))
