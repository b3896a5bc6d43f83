"""Running one training case: two steps beside the reference, or a fine-tune against its stored curve."""

import functools
import tempfile
from pathlib import Path

from safetensors.torch import load_file

from gaudi_models.checkpoint import Checkpoint
from gaudi_models.suite.case import Case
from gaudi_models.suite.gates.training import Recipe, TrainingBaseline, gradient_errors, judge_training, loss_errors
from gaudi_models.suite.jobs import Setup
from gaudi_models.suite.outcome import Outcome
from gaudi_models.suite.output_case import Call
from gaudi_models.suite.reference import blamed_on_the_reference
from gaudi_models.suite.reference.training import TrainingReference, learning_rate, make_batch, train_reference
from gaudi_models.suite.training_job import Way, train

_STEPS = 2  # the second loss shows what the optimiser did


def run_training_case(case: Case, setup: Setup, call: Call, finetune: TrainingBaseline | None) -> Outcome:
    precision, stage = setup.options.precision, case.training.partition("zero")[2]
    way = Way(int(stage or 0), case.training.startswith("ulysses"), case.checkpointing)
    if finetune:
        recipe, reference, curve = finetune.recipe, None, finetune.curve
    else:
        # The causal flag serves left padding alone. Ranks that share out the rows each balance their own routers.
        how = case.attention == "flash_causal", way.ulysses or case.world_size == 1
        recipe, reference = _reference(setup.folder, precision, learning_rate(case.subject), *how)
        curve = reference.curve
    with tempfile.TemporaryDirectory(prefix="gaudi-models-gradients-") as folder:
        ranks = call(train, (setup, recipe, way, path := f"{folder}/gradients.safetensors"))
        by_rank = (loss_errors(losses, curve, precision) for _, losses in ranks)
        first, *later = (max(step, key=lambda each: each.error) for step in zip(*by_rank, strict=True))
        found = {key.split()[1]: tensor for key, tensor in sorted(load_file(path).items())}
        noise = reference.gradient_noise[precision] if reference else {}
        gradients = list(gradient_errors(found, reference.gradients, noise, precision)) if reference else []
    return judge_training([first, *gradients, *later], recipe, ranks[0][0])


@functools.lru_cache(maxsize=4)
def _reference(
    folder: str, precision: str, rate: float, pads_left: bool, router_loss: bool
) -> tuple[Recipe, TrainingReference]:
    checkpoint = Checkpoint(Path(folder))
    recipe = Recipe([make_batch(checkpoint, pads_left)], _STEPS, rate, router_loss)
    with blamed_on_the_reference(f"train {folder}"):
        return recipe, train_reference(checkpoint, recipe, [precision])
