"""Naming the place in any model, from the modules that the engine and the reference share by name.

The fault lies after the last event whose tensors all agree, and before the one that departs. The place is the
innermost module that was running all that while. So a site that cannot be compared makes the place wider, not wrong.
"""

import itertools
from collections.abc import Collection

from gaudi_models.triage.locate import operations as op
from gaudi_models.triage.locate.compare import Comparison, Layout
from gaudi_models.triage.locate.operations import Place, Point, Spread
from gaudi_models.triage.locate.reference import Expected
from gaudi_models.triage.locate.sites import CHOOSE, ENTER, HEAD, LEAVE, Event, Survey
from gaudi_models.triage.locate.survey import survey
from gaudi_models.triage.locate.traced import TracedRun

LAYER_ITSELF, WHOLE_LAYER = "the layer's own code", "the layer as a whole"
_CLEARLY = 2.0  # times the limit
_NAMES_SHOWN = 4


class SharedPlaces:
    def __init__(self, run: TracedRun) -> None:
        tokens = max(run.request.prompts, key=len)
        [found] = run.reference_model.run("surveying", survey, [tokens])
        self.survey: Survey = found
        self.layers, self.recorded = found.layers, run.record(found)
        self.layout = Layout(dict.fromkeys(found.by_point, Spread.UNKNOWN), run.options.dtype, fp8=run.fp8)

    def name(self, point: Point) -> str:
        return self.survey.by_point[point].event.module or WHOLE_LAYER

    def place(self, worst: Comparison, position: int, comparisons: list[Comparison], expected: Expected) -> Place:
        event = self.survey.by_point[worst.point].event
        here = [each for each in comparisons if each.point == worst.point]
        over = [error > each.limit for each in here for error in each.errors.values()]
        if 2 * sum(over) < len(over) and self._chooses_unseen(event, {each.point for each in comparisons}):
            tie = "the engine's choice of experts cannot be seen, so a near tie may explain it"
            return Place(None, "", [f"{_in_words(event, True)} departs at a few tokens", tie])
        agreeing = {each.point for each in comparisons if each.row == worst.row and position in each.errors}
        place = place_of(event, agreeing, self.survey)
        if self.layout.fp8:
            place.facts.append("FP8's noise can hide an earlier cause")
        elif all(each.error < _CLEARLY * each.limit for each in here):
            place.facts.append("that is only just over the limit, so the cause may lie earlier")
        return place

    def _chooses_unseen(self, event: Event, compared: Collection[Point]) -> bool:
        """Whether the event is in a block of experts whose choice the reference could not follow."""
        blocks = [block.module for block in self.survey.routed if block.layer == event.layer]
        inside = any(not block or f"{event.module}.".startswith(f"{block}.") for block in blocks)
        choices = [s for s in self.survey.sites if s.event.layer == event.layer and s.event.kind.startswith(CHOOSE)]
        return inside and not (choices and all(site.point in compared for site in choices))


def place_of(departing: Event, agreeing: Collection[Point], survey: Survey) -> Place:
    """`agreeing` holds the earlier points that were compared at the departing token."""
    before = itertools.takewhile(lambda site: site.event != departing, survey.sites)
    events = [(event, list(sites)) for event, sites in itertools.groupby(before, lambda site: site.event)]
    sound = [index for index, (_, sites) in enumerate(events) if all(site.point in agreeing for site in sites)]
    if not sound and departing == Event(0, "", ENTER):
        return Place(None, op.EMBEDDING, ["what the first layer gets is wrong already"])
    if not sound:
        return Place(None, "", [f"{_in_words(departing, True)} is wrong, and nothing before it could be compared"])
    right = events[sound[-1]][0]
    if right.layer != departing.layer:
        return _across_layers(right, departing, survey.layers)
    if departing.layer == survey.layers:
        return Place(None, op.HEAD, [])
    paths = zip(_running(right, LEAVE), _running(departing, ENTER), strict=False)
    module = ".".join(part for part, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], paths))
    between = dict.fromkeys(event.module for event, _ in events[sound[-1] + 1 :])
    skipped = [name for name in between if name not in (module, departing.module)]
    facts = [f"{_in_words(right)} is right, and {_in_words(departing)} is not"]
    if skipped:
        more = " and others" if len(skipped) > _NAMES_SHOWN else ""
        facts.append(f"{', '.join(skipped[:_NAMES_SHOWN])}{more} could not be compared")
    elif right.module != departing.module:
        facts.append("suspect the code between the two, and any positions, mask or cache that it uses")
    return Place(departing.layer, module or (WHOLE_LAYER if any(between) else LAYER_ITSELF), facts)


def _across_layers(right: Event, wrong: Event, layers: int) -> Place:
    facts = [f"{_in_words(right, True)} is right, and {_in_words(wrong, True)} is not"]
    if right == Event(layers - 1, "", LEAVE) and wrong == Event(layers, HEAD, ENTER):
        return Place(None, op.FINAL_NORM, facts)
    if right == Event(wrong.layer - 1, "", LEAVE) and wrong == Event(wrong.layer, "", ENTER):
        return Place(None, f"between layers {right.layer} and {wrong.layer}", facts)
    return Place(None, "", facts)


def _running(event: Event, outside: str) -> list[str]:
    """Returns the path of the event's module, or of its parent if the event is of the kind `outside`."""
    parts = event.module.split(".") if event.module else []
    return parts[:-1] if event.kind == outside else parts


def _in_words(event: Event, with_layer: bool = False) -> str:
    name = event.module or (f"layer {event.layer}" if with_layer else "the layer")
    if with_layer and event.module not in ("", HEAD):
        name += f" of layer {event.layer}"
    words = {ENTER: f"the input of {name}", LEAVE: f"the output of {name}"}
    return words.get(event.kind, f"the choice of experts in {name}")
