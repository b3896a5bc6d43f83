"""One traced run beside the reference, and the first place at which the two part."""

import itertools
import tempfile
from collections.abc import Sequence
from dataclasses import replace

from gaudi_models.base.distance import brief, spell
from gaudi_models.errors import CheckpointError, GaudiModelsError, first_line
from gaudi_models.inputs.adapters import virtual_tokens
from gaudi_models.inputs.checkpoint import Checkpoint
from gaudi_models.runtime.models import read_config
from gaudi_models.runtime.models.config import ModelConfig
from gaudi_models.suite.cases.scenario import Scenario
from gaudi_models.suite.evidence import CHOICE, NUMBERS, SCORES, Departure, LayerError, Location
from gaudi_models.suite.gates.outputs.gate import spelt_out
from gaudi_models.suite.results import Outcome
from gaudi_models.suite.session import Suite
from gaudi_models.triage.locate.compare import Comparison, compare
from gaudi_models.triage.locate.reference import Expected
from gaudi_models.triage.locate.served import ServedRun
from gaudi_models.triage.locate.shared_places import SharedPlaces
from gaudi_models.triage.locate.traced import TracedRun
from gaudi_models.triage.locate.usual_places import UsualPlaces

Places = UsualPlaces | SharedPlaces


def in_the_layers(outcome: Outcome) -> bool:
    """Whether a layer may be at fault."""
    return bool({NUMBERS, CHOICE, SCORES}.intersection(outcome.evidence.symptoms))


def locate(suite: Suite, scenario: Scenario, outcome: Outcome) -> Location:
    """`outcome` is the scenario's. If that is a pass, the first rows of the last request are looked at."""
    symptoms = outcome.evidence.symptoms
    if symptoms and not in_the_layers(outcome):
        return Location(f"no layer is compared, since the fault shows as {symptoms[0]}")
    if suite.settings.platform.engine.server:
        return Location("a running server's layers cannot be seen; under --engine vllm they can")
    if any(request.search for request in scenario.requests):
        return Location(
            "no layer is compared, since a search moves rows about; if it is needed, suspect its reordering"
        )
    if virtual_tokens(suite.references.with_files(scenario).options.adapter):
        return Location("no layer is compared under a prefix-tuning adapter")
    try:
        with tempfile.TemporaryDirectory(prefix="gaudi-models-trace-") as folder:
            kind = ServedRun if suite.settings.platform.engine.launch else TracedRun
            run = kind(suite, spelt_out(scenario, suite.references, suite.workers), outcome, folder)
            return _locate(run, had_graphs=scenario.options.graphs or scenario.options.compile)
    except GaudiModelsError as error:
        return Location(f"the engine could not be traced: {error}")
    except Exception as error:  # the failure itself must still be reported
        return Location(f"the reference could not be traced: {type(error).__name__}: {first_line(error)}")


def _locate(run: TracedRun, had_graphs: bool) -> Location:
    places = _places(run)
    if places.recorded.vanished:
        cause = "graphs or compiled regions" if had_graphs else "timing, or memory that is not initialised"
        how = "runs without graphs and waits for each tensor"
        return Location(f"the fault vanishes under tracing, which {how}: suspect {cause}", vanishes=True)
    expected = run.expected(places.recorded.texts, places.survey)
    comparisons = compare(places.recorded.ranks, expected, places.layout)
    by_layer = _by_layer(comparisons, places)
    if first := next((each.point for each in comparisons if each.departs), None):
        departing = [each for each in comparisons if each.point == first and each.departs]
        return replace(_describe(run, places, departing, comparisons, expected), by_layer=by_layer)
    if not comparisons:
        return Location("no place can be named: none of the engine's tensors could be matched with the reference's")
    if run.fp8:
        return Location("no operation departs by more than FP8's noise, which can hide a fault", None, by_layer)
    summary = "no operation departs from the reference by more than the dtype explains"
    if run.failed and comparisons[-1].point.layer == places.layers:
        summary += ": look after lm_head, at which position's logits are used and how"
    return Location(summary, None, by_layer)


def _places(run: TracedRun) -> Places:
    """Names differ in meaning between families, so the usual points serve only ours that are built as Llama is."""
    if config := _our_config(run.checkpoint):
        recorded = run.record()
        if any(recorded.ranks[0].values()):
            return UsualPlaces(run, recorded, config)
    return SharedPlaces(run)


def _our_config(checkpoint: Checkpoint) -> ModelConfig | None:
    if checkpoint.trusts_code and "auto_map" in checkpoint.settings:
        return None
    try:
        config = read_config(checkpoint.settings, "config.json")
    except CheckpointError:
        return None
    return None if config.latent or config.sinks or config.fused_weights or config.local_rope else config


def _by_layer(comparisons: Sequence[Comparison], places: Places) -> list[LayerError]:
    inside = (each for each in comparisons if 0 <= each.point.layer < places.layers)
    worst = (
        max(alike, key=lambda each: each.error / each.limit)
        for _, alike in itertools.groupby(inside, lambda each: each.point.layer)
    )
    return [
        LayerError(each.point.layer, places.name(each.point), brief(each.error), brief(each.limit)) for each in worst
    ]


def _describe(
    run: TracedRun,
    places: Places,
    departing: list[Comparison],
    comparisons: list[Comparison],
    expected: dict[int, Expected],
) -> Location:
    def step_of(each: Comparison, position: int) -> int:
        return max(0, position - len(run.request.prompts[each.row]) + 1)

    over = [(each, at) for each in departing for at, error in each.errors.items() if error > each.limit]
    step = min(step_of(*pair) for pair in over)
    worst, position = max((pair for pair in over if step_of(*pair) == step), key=lambda pair: pair[0].errors[pair[1]])
    layer, operation, facts = places.place(worst, position, comparisons, expected[worst.row])
    rounding = "FP8" if run.fp8 else run.options.dtype
    size = f"relative error {spell(worst.errors[position])}, where {rounding} explains up to {worst.limit:.2g}"
    details = "; ".join([worst.misshapen or size, *facts])
    if not operation:
        return Location(f"no place can be named: {details}")
    ranks = sorted({each.rank for each in departing if each.rank is not None})
    when = f"in decode, at new token {step + 1}" if step else "in prefill"
    where = operation if layer is None else f"layer {layer}, {operation}"
    departure = Departure(layer, operation, "decode" if step else "prefill", ranks)
    return Location(f"{where}, {when}, {_ranks_in_words(ranks, run.world_size)}: {details}", departure)


def _ranks_in_words(ranks: list[int], size: int) -> str:
    if not ranks:
        return f"in the sum over the {size} ranks"
    if len(ranks) == size > 1:
        return "on both ranks" if size == 2 else f"on all {size} ranks"
    listed = f"on {'ranks' if len(ranks) > 1 else 'rank'} {', '.join(map(str, ranks))}"
    return f"{listed} of {size}" if size > 1 else listed
