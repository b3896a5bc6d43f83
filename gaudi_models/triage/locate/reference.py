"""The reference's tensors at the same points: in fp32, and in the engine's precision to learn what that costs."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gaudi_models.suite.reference.passes import score
from gaudi_models.suite.reference.precisions import PRECISIONS
from gaudi_models.suite.reference.routing import Routing
from gaudi_models.suite.reference.rows import ReferenceModel, usual_shifts
from gaudi_models.triage.hooks import Hooks
from gaudi_models.triage.locate import operations as op
from gaudi_models.triage.locate.alignment import Copies
from gaudi_models.triage.locate.inner_taps import note_inside_the_reference
from gaudi_models.triage.locate.operations import Point
from gaudi_models.triage.locate.readout import Query, read_weights
from gaudi_models.triage.locate.recorder import Recorder, Values
from gaudi_models.triage.locate.shared_taps import SharedTaps
from gaudi_models.triage.locate.sites import Survey
from gaudi_models.triage.locate.taps import Taps

_NEAR_TIE = 2**-6  # of the largest router logit: a few steps of bf16


@dataclass(frozen=True)
class Text:
    prompt: list[int]
    tokens: list[int]
    kept: Collection[int]
    engine: Values  # on rank 0


@dataclass(frozen=True)
class Expected:
    exact: Values
    noisy: list[Values]  # one for each rounding


def expected_values(
    reference_model: ReferenceModel, texts: Sequence[Text], precision: str, what: Query | Survey | None = None
) -> list[Expected]:
    """Records a query's attention weights, a survey's sites, or else the usual points."""
    exact = reference_model.run("tracing", partial(_run, shifts=(0,), what=what), texts)
    shifts = (0, *(shift for shift in usual_shifts(precision) if shift))
    noisy = reference_model.run(
        f"tracing {precision}", partial(_run, shifts=shifts, what=what), texts, PRECISIONS[precision]
    )
    return [Expected(one[0], copies) for one, copies in zip(exact, noisy, strict=True)]


def _run(text: Text, model: Any, shifts: Sequence[int], what: Query | Survey | None) -> list[Values]:
    recorder = Recorder(Copies(), dict.fromkeys(range(len(shifts)), text.kept))
    with Hooks() as hooks:
        if isinstance(what, Survey):
            SharedTaps(model, what, recorder, hooks, followed=text.engine)
        else:
            taps, preferences = Taps(model, recorder, hooks), _preferences(text, model)
            if what:
                read_weights(what, taps)
            else:
                taps.note_everything()
                note_inside_the_reference(taps, model.config, preferences)
            hooks.enter_context(Routing(preferences).held(model, len(shifts), ""))
        score(model, text.prompt, text.tokens, shifts)
    return list(recorder.rows.values())


def _preferences(text: Text, model: Any) -> dict[int, Tensor]:
    """The reference takes the engine's experts, so that a near tie is no departure. A wrong router still is one."""
    preferences, positions = {}, range(len(text.prompt) + len(text.tokens) - 1)
    for point, found in text.engine.items():
        if point.operation == op.ROUTER and set(positions) <= found.keys():
            logits = torch.stack([found[position] for position in positions])
            if taken := text.engine.get(Point(point.layer, op.ROUTING)):
                chosen = torch.stack([taken[position] for position in positions]) > 0
                logits += chosen * _NEAR_TIE * logits.abs().amax(1, keepdim=True)
            router = getattr(model.model.layers[point.layer].mlp, "gate", None)
            if router is not None and logits.shape[1] == len(router.weight) and logits.isfinite().all():
                preferences[point.layer] = logits[None]
    return preferences
