"""What the ranks do for `locate`: the suite's own jobs, with hooks around one request."""

import contextlib
import json
import os
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from unittest.mock import patch

from torch import nn

from gaudi_models.base.records import to_plain
from gaudi_models.base.request import Request
from gaudi_models.base.traffic import Wave
from gaudi_models.engines.native.engine import NativeEngine
from gaudi_models.engines.protocol import Engine, Exchange, ForcedRequest, ScoreRequest
from gaudi_models.engines.workers.jobs import Generated, Served, Setup, generate_all, loaded, observe_all
from gaudi_models.errors import GaudiModelsError
from gaudi_models.triage.hooks import Hooks
from gaudi_models.triage.locate.alignment import RequestRows, ScoredRows
from gaudi_models.triage.locate.inner_taps import note_our_attention
from gaudi_models.triage.locate.readout import read_weights
from gaudi_models.triage.locate.recorder import Recorder
from gaudi_models.triage.locate.shared_taps import SharedTaps
from gaudi_models.triage.locate.taps import Taps, has_usual_names
from gaudi_models.triage.locate.watch import WATCH_VARIABLE, Watch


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


def send_watched(setup: Setup, waves: list[Wave], watch: Watch) -> Exchange:
    """The server is started anew, with hooks in its workers."""
    launch = setup.engine.launch
    assert launch
    flags = *launch.flags, "--worker-extension-cls", f"{__package__}.vllm_taps.Extension"
    with patch.dict(os.environ, {WATCH_VARIABLE: json.dumps(to_plain(watch))}):
        engine = loaded.new_engine(replace(setup, engine=replace(setup.engine, launch=replace(launch, flags=flags))))
    return engine.send(waves)


@contextlib.contextmanager
def _watched(watch: Watch, rows: RequestRows, engine: Engine, index: int) -> Iterator[None]:
    if index != watch.request:
        yield
        return
    if not isinstance(model := getattr(engine, "model", None), nn.Module):
        raise GaudiModelsError("it has no torch module as its `model`")
    recorder = Recorder(rows, {row: set(positions) for row, positions in watch.kept.items()})
    with Hooks() as hooks:
        if isinstance(engine, NativeEngine):
            hooks.skip_rereading(engine.generator.runner)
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
