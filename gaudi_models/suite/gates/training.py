"""The training gate: the loss at each step, and the first step's gradients, against transformers in one process."""

import functools
import math
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from statistics import median
from typing import NamedTuple

from safetensors.torch import load_file
from torch import Tensor

from gaudi_models.base.distance import NOT_FINITE, brief, relative_error, spell
from gaudi_models.engines.measures import Recipe
from gaudi_models.engines.native.training import Way, train
from gaudi_models.engines.protocol import CannotError
from gaudi_models.engines.workers.crew import Workers
from gaudi_models.errors import GaudiModelsError
from gaudi_models.inputs.checkpoint import Checkpoint
from gaudi_models.suite.cases.case import Case
from gaudi_models.suite.cases.scenario import Scenario
from gaudi_models.suite.cases.workloads import FINETUNE
from gaudi_models.suite.evidence import GRADIENTS, LOSS, Accuracy, Evidence, Judged
from gaudi_models.suite.gates.ranks import ranks_for, require_able
from gaudi_models.suite.reference import blamed_on_the_reference
from gaudi_models.suite.reference.lookup import References
from gaudi_models.suite.reference.training import TrainingReference, learning_rate, make_batch, train_reference
from gaudi_models.suite.results import Outcome, Status
from gaudi_models.suite.store.formats import Curve

# Times the reference's own error in the precision, and the least that is allowed.
_FACTORS = {"float32": 8.0}
_USUAL_FACTOR, _FLOOR = 4.0, 2e-4
_PROBLEMS_SHOWN = 10

Gradients = Mapping[str, Tensor]
_STEPS = 2  # the second loss shows what the optimiser did


class Measure(NamedTuple):
    symptom: str
    what: str
    error: float
    limit: float


def loss_errors(losses: Sequence[float], curve: Curve, precision: str) -> Iterator[Measure]:
    """Errors grow from step to step, and one step's noise may happen to be small, so each has the next one's too."""
    noise = curve.noise[precision]
    for step, (found, wanted) in enumerate(zip(losses, curve.losses, strict=True)):
        limit = _limit(max(noise[: 2 * step + 2]), precision)
        what = f"the loss at step {step + 1} is {found:.5f} against {wanted:.5f}: its error"
        yield Measure(LOSS, what, brief(abs(found - wanted)), limit)


def gradient_errors(
    found: Gradients, exact: Gradients, noise: Mapping[str, float], precision: str
) -> Iterator[Measure]:
    """From the head down, as the backward pass goes, so that the first wrong one is nearest the fault."""
    typical = median(noise.values())
    for name in sorted(exact.keys() - found.keys()):
        yield Measure(GRADIENTS, f"the gradient of {name} is missing: its error", NOT_FINITE, _FLOOR)
    for name in sorted(found.keys() - exact.keys()):
        yield Measure(GRADIENTS, f"the reference has no gradient of {name}: its error", NOT_FINITE, _FLOOR)
    for name in reversed([name for name in found if name in exact]):
        error = brief(relative_error(found[name], exact[name]))
        what = f"the gradient of {name}: its relative error"
        yield Measure(GRADIENTS, what, error, _limit(max(noise[name], typical), precision))


def judge_training(measures: Sequence[Measure], recipe: Recipe, device: str) -> Outcome:
    wrong = [each for each in measures if each.error > each.limit]
    worst = max(measures, key=lambda each: each.error / each.limit)
    accuracy = Accuracy("training error", worst.error, brief(worst.error / worst.limit))
    sizes: dict[str, float] = {}
    for each in wrong:
        sizes[each.symptom] = max(sizes.get(each.symptom, 0), min(brief(each.error / each.limit), NOT_FINITE))
    judged = Judged(sum(len(batch.input_ids) for batch in recipe.batches), recipe.steps)
    evidence = Evidence(device, list(sizes), sizes, accuracy, judged)
    if not wrong:
        return Outcome(Status.PASS, f"{accuracy.load:.0%} of the limit on {device}", evidence=evidence)
    lines = [f"{each.what} {spell(each.error)} is over the limit of {each.limit:.2g}" for each in wrong]
    details = [f"The first of {len(lines)} findings, on {device}:", *lines[:_PROBLEMS_SHOWN]]
    return Outcome(Status.REGRESSION, lines[0], "\n".join(details), evidence)


def _limit(noise: float, precision: str) -> float:
    if not math.isfinite(noise):
        raise GaudiModelsError(f"the reference itself gives NaN or Inf in {precision}, so it sets no limit")
    return max(_FACTORS.get(precision, _USUAL_FACTOR) * noise, _FLOOR)


def training_gate(scenario: Scenario, references: References, workers: Workers, case: Case) -> Outcome:
    """The `case` says how the ranks share out the training."""
    if not workers.abilities().can_train:
        raise CannotError("it does not train")
    require_able(scenario, references, workers)
    checkpoint, (setup, call) = references.checkpoint(scenario.spec), ranks_for(scenario, references, workers)
    if checkpoint.quantization or scenario.options.engine_rounds:
        return Outcome(Status.NOT_RUN, "a quantised model is not trained")
    finetune = references.stored.training(scenario.spec, checkpoint) if case.workload == FINETUNE else None
    precision, stage = setup.options.precision, case.training.partition("zero")[2]
    way = Way(int(stage or 0), case.training.startswith("ulysses"), case.checkpointing)
    if finetune:
        recipe, reference, curve = finetune.recipe, None, finetune.curve
    else:
        # The causal flag serves left padding alone. Ranks that share out the rows each balance their own routers.
        how = case.attention == "flash_causal", way.ulysses or case.world_size == 1
        recipe, reference = _reference(checkpoint, precision, learning_rate(case.spec), *how)
        curve = reference.curve
    with tempfile.TemporaryDirectory(prefix="gaudi-models-gradients-") as folder:
        ranks = call(train, setup, recipe, way, path := f"{folder}/gradients.safetensors")
        by_rank = (loss_errors(losses, curve, precision) for _, losses in ranks)
        first, *later = (max(step, key=lambda each: each.error) for step in zip(*by_rank, strict=True))
        found = {key.split()[1]: tensor for key, tensor in sorted(load_file(path).items())}
        noise = reference.gradient_noise[precision] if reference else {}
        gradients = list(gradient_errors(found, reference.gradients, noise, precision)) if reference else []
    return judge_training([first, *gradients, *later], recipe, ranks[0][0])


@functools.lru_cache(maxsize=4)
def _reference(
    checkpoint: Checkpoint, precision: str, rate: float, pads_left: bool, router_loss: bool
) -> tuple[Recipe, TrainingReference]:
    recipe = Recipe([make_batch(checkpoint, pads_left)], _STEPS, rate, router_loss)
    with blamed_on_the_reference(f"train {checkpoint.folder}"):
        return recipe, train_reference(checkpoint, recipe, [precision])
