"""Recording the sites that a model shares with the reference's survey. What it lacks is left out."""

import torch
from torch import Tensor, nn

from gaudi_models.errors import GaudiModelsError
from gaudi_models.triage.hooks import Hooks
from gaudi_models.triage.locate.edges import Edges, lists_of, on_each_pass
from gaudi_models.triage.locate.operations import Point
from gaudi_models.triage.locate.recorder import Recorder, Values
from gaudi_models.triage.locate.sites import BEST, SCORES, UNREADABLE, Event, Survey, by_token

CHOSEN = "chosen"  # The experts' indices are kept for the reference to follow, and are not compared.


class SharedTaps:
    def __init__(
        self, model: nn.Module, survey: Survey, recorder: Recorder, hooks: Hooks, followed: Values | None = None
    ) -> None:
        """The reference is given the engine's values as `followed`, and takes the experts that the engine chose."""
        self._survey, self._recorder, self._followed = survey, recorder, followed
        self._seen: set[Point] = set()  # in the pass in progress
        stack = _same_stack(model, survey)
        Edges(model, stack, hooks, self._see, self._steer)
        on_each_pass(model, stack, hooks, self._begin)

    def _begin(self, tokens: Tensor) -> None:
        self._seen.clear()
        self._recorder.begin(tokens)

    def _see(self, event: Event, name: str, tensor: Tensor) -> None:
        if not (site := self._survey.by_point.get(point := event.point(name))) or not self._recorder.spans:
            return
        shape = self._recorder.shape
        if event.layer == self._survey.layers and tensor.dim() == 3:
            shape = (shape[0], min(shape[1], tensor.shape[1]))  # Logits may be trimmed.
        if point in self._seen:  # The survey saw one call, and nothing says which of these is its equal.
            self._recorder.forget(point)
        elif (values := by_token(tensor, site.axis, shape)) is not None and values.shape[2] == site.width:
            self._recorder.note(point, values)
        self._seen.add(point)

    def _steer(self, event: Event, chosen: Tensor) -> Tensor | None:
        scores, best = (self._survey.by_point.get(event.point(name)) for name in (SCORES, BEST))
        values = by_token(chosen, best.axis if best else UNREADABLE, self._recorder.shape)
        if not (scores and best and self._recorder.spans) or values is None or values.shape[2] != best.width:
            return None
        if self._followed is None:
            self._recorder.note(event.point(CHOSEN), values, everywhere=True)
            return None
        taken, positions = self._followed.get(event.point(CHOSEN), {}), self._recorder.spans[0].positions
        if best.axis != 1 or not taken.keys() >= set(positions):
            return None
        wanted = torch.stack([taken[position] for position in positions]).long()
        if wanted.max() >= scores.width * chosen.shape[-1] // best.width:
            return None
        return wanted.expand_as(values).reshape(chosen.shape)


def _same_stack(model: nn.Module, survey: Survey) -> nn.ModuleList:
    """Wrappers change a list's name, and a vision tower may be as deep, so the names inside it decide."""
    wanted = {f"{site.event.layer}.{site.event.module}" for site in survey.sites}
    lists = {name: each for name, each in lists_of(model).items() if len(each) == survey.layers}
    if not lists:
        raise GaudiModelsError(f"its model has no list of {survey.layers} layers, as the reference has")

    def likeness(name: str) -> tuple[int, int]:
        shared = wanted.intersection(inner for inner, _ in lists[name].named_modules())
        return len(shared), len(set(name.split(".")) & set(survey.stack.split(".")))

    return lists[max(lists, key=likeness)]
