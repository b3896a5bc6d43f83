"""Training transformers' model in one process, and measuring what each precision costs it."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gaudi_models.base.distance import relative_error
from gaudi_models.base.progress import progress
from gaudi_models.engines.measures import Batch, Recipe
from gaudi_models.inputs.checkpoint import Checkpoint
from gaudi_models.inputs.text import load_tokenizer, pad_token_id
from gaudi_models.suite.cases.workloads import prompt_text
from gaudi_models.suite.reference.model import load_reference, origin
from gaudi_models.suite.reference.points import text_name
from gaudi_models.suite.reference.precisions import PRECISIONS
from gaudi_models.suite.reference.rope import rope_threshold
from gaudi_models.suite.reference.rows import usual_shifts
from gaudi_models.suite.reference.traits import traits_of
from gaudi_models.suite.samples.specs import ModelSpec
from gaudi_models.suite.store.formats import STORED_PRECISIONS, Curve, TrainingBaseline

# No number of ranks divides the width, and the first of four holds no label at all.
_LENGTHS, _UNLABELLED = (45, 30, 38, 21, 45, 17, 33, 26), 13
_FINETUNE_STEPS = 16


@dataclass(frozen=True)
class TrainingReference:
    curve: Curve
    gradients: dict[str, Tensor]  # of the first step
    gradient_noise: dict[str, dict[str, float]]  # by precision and weight


def make_batch(checkpoint: Checkpoint, pads_left: bool) -> Batch:
    tokenizer = load_tokenizer(checkpoint)
    texts = [tokenizer.encode(prompt_text(row), verbose=False) for row in range(len(_LENGTHS))]
    rows = [text[(start := 4 * row + 50 * pads_left) : start + _LENGTHS[row]] for row, text in enumerate(texts)]

    def padded(rows: list[list[int]], value: int) -> list[list[int]]:
        fillers = [[value] * (max(_LENGTHS) - len(row)) for row in rows]
        return [filler + row if pads_left else row + filler for row, filler in zip(rows, fillers, strict=True)]

    labels = [[-100] * _UNLABELLED + row[_UNLABELLED:] for row in rows]
    mask = [[1] * len(row) for row in rows]
    return Batch(padded(rows, pad_token_id(tokenizer, checkpoint)), padded(mask, 0), padded(labels, -100))


def learning_rate(spec: ModelSpec) -> float:
    return 1e-3 if spec.tier == "tiny" else 2e-5


def record_finetune(spec: ModelSpec, checkpoint: Checkpoint) -> TrainingBaseline:
    recipe = Recipe([make_batch(checkpoint, left) for left in (False, True)], _FINETUNE_STEPS, learning_rate(spec))
    method = "transformers in float32 on the CPU, in one process, with torch's AdamW"
    curve = train_reference(checkpoint, recipe, STORED_PRECISIONS).curve
    return TrainingBaseline(origin(spec, checkpoint, method), recipe, curve)


def train_reference(checkpoint: Checkpoint, recipe: Recipe, precisions: Sequence[str]) -> TrainingReference:
    model = load_reference(checkpoint)
    moves = bool(precisions) and traits_of(model).shifts and not rope_threshold(model)
    losses, gradients = _train(model, recipe, shift=0)
    del model
    noise = {precision: [0.0] * recipe.steps for precision in precisions}
    gradient_noise = {precision: dict.fromkeys(gradients, 0.0) for precision in precisions}
    runs = [(precision, shift) for precision in precisions for shift in usual_shifts(precision)]
    for precision, shift in progress(runs, "Reference: training"):
        strayed, noisy = _train(load_reference(checkpoint, *PRECISIONS[precision][:2]), recipe, shift * moves)
        steps = zip(noise[precision], strayed, losses, strict=True)
        noise[precision] = [float(f"{max(worst, abs(one - other)):.3g}") for worst, one, other in steps]
        for name, worst in gradient_noise[precision].items():
            gradient_noise[precision][name] = max(worst, relative_error(noisy[name], gradients[name]))
    return TrainingReference(Curve([round(loss, 6) for loss in losses], noise), gradients, gradient_noise)


def _train(model: Any, recipe: Recipe, shift: int) -> tuple[list[float], dict[str, Tensor]]:
    """In eval mode, since dropout cannot be matched draw for draw. For `shift`, see `passes.score`."""
    optimizer = torch.optim.AdamW(model.requires_grad_().parameters(), recipe.learning_rate)
    routers = {"output_router_logits": recipe.router_loss} if hasattr(model.config, "num_experts_per_tok") else {}
    losses, gradients = [], dict[str, Tensor]()
    for step in range(recipe.steps):
        batch = {name: torch.tensor(rows) for name, rows in vars(recipe.batches[step % len(recipe.batches)]).items()}
        positions = {"position_ids": torch.arange(batch["labels"].shape[1])[None] + shift} if shift else {}
        loss = model(**batch, **positions, use_cache=False, **routers).loss
        loss.backward()
        for weight in (weight for weight in model.parameters() if weight.grad is None):
            weight.grad = torch.zeros_like(weight)  # an idle expert keeps its momentum, as in version 5
        gradients = gradients or _with_stacked_experts(_of_the_text_side(model))
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, gradients


def _of_the_text_side(model: Any) -> dict[str, Tensor]:
    """Returns the gradients by the names of a text model."""
    found = {name: each.grad for name, each in model.named_parameters()}
    inside = {text_name(name): each for name, each in found.items() if text_name(name) != name}
    return inside | {name: each for name, each in found.items() if name.startswith("lm_head") or not inside}


def _with_stacked_experts(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """One tensor for each projection of a layer's experts, whichever way this transformers holds them."""
    whole, listed = {}, defaultdict(list)
    for name, tensor in tensors.items():
        if match := re.fullmatch(r"(.*\.experts)\.\d+\.(\w+)\.weight", name):
            listed[f"{match[1]}.{match[2]}"].append(tensor)
        elif name.endswith(".gate_up_proj") and f"{name}_bias" not in tensors:
            whole[name.replace("gate_up", "gate")], whole[name.replace("gate_up", "up")] = tensor.chunk(2, 1)
        elif ".experts.gate_up_proj" in name:  # gpt-oss has [in, out], and its two outputs alternate.
            for at, part in enumerate(("gate", "up")):
                whole[name.replace("gate_up", part)] = tensor[..., at::2].movedim(-1, 1)
        elif name.endswith(".experts.down_proj") and f"{name}_bias" in tensors:
            whole[name] = tensor.mT
        else:
            whole[name] = tensor
    return whole | {name: torch.stack(parts) for name, parts in listed.items()}
