"""What the ranks do for `locate`: the suite's own jobs, with hooks around one request."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from gaudi_models.base.request import Request
from gaudi_models.engines.native.engine import NativeEngine
from gaudi_models.engines.protocol import Engine, ForcedRequest
from gaudi_models.engines.workers.jobs import Generated, Served, Setup, loaded, ours, warmed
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
    engine, observations = loaded.new_engine(setup), []
    for index in warmed(engine, [each.request for each in forced]):
        with _watched(engine, forced[index].request, watch) if index == watch.request else contextlib.nullcontext():
            observations.append(engine.observe(forced[index]))
    return Served(engine.describe(), engine.notes(), observations)


def serve_unforced(setup: Setup, requests: list[Request], watch: Watch) -> Generated:
    engine, answers = loaded.new_engine(setup), []
    for index in warmed(engine, requests):
        with _watched(engine, requests[index], watch) if index == watch.request else contextlib.nullcontext():
            answers.append(engine.generate(requests[index]))
    return Generated(engine.describe(), engine.notes(), answers)


def score_prompts(setup: Setup, request: Request, watch: Watch) -> bool:
    """Through the path that lm-eval takes."""
    engine, width = ours(loaded.new_engine(setup)), request.prompt_width
    padding = [width - len(prompt) for prompt in request.prompts]
    tokens = [[request.pad_token_id] * count + prompt for count, prompt in zip(padding, request.prompts, strict=True)]
    upload = engine.backend.upload
    with torch.no_grad(), _watched(engine, request, watch):
        engine.generator.runner.score(StepInputs(upload(tokens), upload(padding), upload([width - 1])), 1)
    return True


@contextlib.contextmanager
def _watched(engine: Engine, request: Request, watch: Watch) -> Iterator[None]:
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
