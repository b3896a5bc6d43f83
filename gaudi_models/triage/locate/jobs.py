"""What the ranks do for `locate`: the suite's own jobs, with hooks around one request."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from torch import nn

from gaudi_models.base.request import Request
from gaudi_models.engines.native.engine import NativeEngine
from gaudi_models.engines.protocol import Engine, ForcedRequest, ScoreRequest
from gaudi_models.engines.workers.jobs import Generated, Served, Setup, generate_all, loaded, observe_all
from gaudi_models.errors import GaudiModelsError
from gaudi_models.triage.hooks import Hooks
from gaudi_models.triage.locate.alignment import RequestRows, ScoredRows
from gaudi_models.triage.locate.inner_taps import note_our_attention
from gaudi_models.triage.locate.readout import Query, read_weights
from gaudi_models.triage.locate.recorder import Recorder
from gaudi_models.triage.locate.shared_taps import SharedTaps
from gaudi_models.triage.locate.sites import Survey
from gaudi_models.triage.locate.taps import Taps, has_usual_names


@dataclass(frozen=True)
class Watch:
    request: int
    kept: dict[int, list[int]]  # by row: positions
    folder: str
    query: Query | None = None  # if set, only this query's attention weights are wanted
    survey: Survey | None = None  # if set, its sites are wanted in place of the usual points

    def path(self, rank: int) -> Path:
        return Path(self.folder) / f"rank{rank}.safetensors"


def serve_forced(setup: Setup, forced: list[ForcedRequest], watch: Watch) -> Served:
    return observe_all(setup, forced, partial(_watched, watch, RequestRows(forced[watch.request].request)))


def serve_unforced(setup: Setup, requests: list[Request], watch: Watch) -> Generated:
    return generate_all(setup, requests, partial(_watched, watch, RequestRows(requests[watch.request])))


def score_prompts(setup: Setup, request: Request, watch: Watch) -> bool:
    """Through the path that lm-eval takes."""
    engine, pairs = loaded.new_engine(setup), [(prompt, [0]) for prompt in request.prompts]
    with _watched(watch, ScoredRows(request), engine, watch.request):
        engine.score(ScoreRequest(pairs, batch_size=len(pairs), buckets=(request.prompt_width,)))
    return True


@contextlib.contextmanager
def _watched(watch: Watch, rows: RequestRows, engine: Engine, index: int) -> Iterator[None]:
    if index != watch.request:
        yield
        return
    if not isinstance(model := getattr(engine, "model", None), nn.Module):
        raise GaudiModelsError("it has no torch module as its `model`")
    recorder = Recorder(rows, {row: set(positions) for row, positions in watch.kept.items()})
    with Hooks() as hooks:
        if watch.survey:
            SharedTaps(model, watch.survey, recorder, hooks)
        elif watch.query:
            read_weights(watch.query, Taps(model, recorder, hooks))
        elif has_usual_names(model):
            taps = Taps(model, recorder, hooks)
            taps.note_everything()
            taps.note_own_routers()
            if isinstance(engine, NativeEngine):
                note_our_attention(taps, model, rows)
        yield
    recorder.save(watch.path(int(os.environ["RANK"])))
