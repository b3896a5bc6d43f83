"""The segmentation gate: each mask and its logits against the fp32 reference. Tensors are [images, prompts, H, W]."""

import functools
import itertools
import math
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from gaudi_models.base.distance import NOT_FINITE, brief
from gaudi_models.engines.native.segmentation import Scene, segment
from gaudi_models.engines.workers.crew import Workers
from gaudi_models.errors import GaudiModelsError
from gaudi_models.suite.cases.scenario import Scenario
from gaudi_models.suite.evidence import COUNTS, NUMBERS, Accuracy, Evidence, Judged
from gaudi_models.suite.gates.ranks import ranks_for
from gaudi_models.suite.reference import blamed_on_the_reference
from gaudi_models.suite.reference.clipseg import reference_logits
from gaudi_models.suite.reference.limits import FP32_FLOOR, MEAN_FACTOR, STEP_FACTOR
from gaudi_models.suite.reference.lookup import References
from gaudi_models.suite.results import Outcome, Status

_STRAY_PIXELS = 4  # so that a mask of a few pixels is not failed for one
_PHOTOGRAPH = "images/coco-39769.png"


def judge_masks(found: Tensor, exact: Tensor, noisy: Tensor, device: str) -> Outcome:
    """`noisy` is the reference in the case's precision."""
    if not (exact.numel() and exact.isfinite().all() and noisy.isfinite().all()):
        raise GaudiModelsError("the reference's logits are empty or hold NaN or Inf, so they can judge nothing")
    judged = Judged(rows=len(exact), steps=len(exact) * exact.shape[1])  # a picture is a row, and a prompt a step
    if found.shape != exact.shape:
        summary = f"the logits are {list(found.shape)}, and the reference's {list(exact.shape)}"
        return Outcome(
            Status.REGRESSION, summary, evidence=Evidence(device, [NUMBERS], {NUMBERS: NOT_FINITE}, judged=judged)
        )
    errors, noise = ((each - exact).square().mean((2, 3)).sqrt() for each in (found, noisy))
    errors = errors.nan_to_num(math.inf, math.inf)
    limit = max(MEAN_FACTOR * noise.max().item(), FP32_FLOOR * exact.std().item())
    overlaps, union = _overlap(found, exact)
    least = 1 - STEP_FACTOR * (1 - _overlap(noisy, exact)[0].min()) - _STRAY_PIXELS / union
    problems = []
    for at in itertools.product(*map(range, errors.shape)):
        label = f"picture {at[0] + 1}, prompt {at[1] + 1}"
        if errors[at] > limit:
            problems.append(f"{label}: the logits' error {errors[at]:.2g} is over the limit of {limit:.2g}")
        if overlaps[at] < least[at]:
            problems.append(f"{label}: the mask's IoU {overlaps[at]:.3f} is under the limit of {least[at]:.3f}")
    load = errors.max().item() / limit
    sizes = {NUMBERS: brief(max(load, ((1 - overlaps) / (1 - least)).max().item()))} if problems else {}
    evidence = Evidence(device, list(sizes), sizes, Accuracy("logit error", brief(load * limit), brief(load)), judged)
    if problems:
        return Outcome(Status.REGRESSION, problems[0], "\n".join([*problems[1:], f"Found on {device}."]), evidence)
    return Outcome(Status.PASS, f"{load:.0%} of the limit, IoU {overlaps.min():.3f} or more, on {device}", "", evidence)


def _overlap(one: Tensor, other: Tensor) -> tuple[Tensor, Tensor]:
    """The IoU of the masks at a probability of one half, and the pixels in either. Two empty masks agree."""
    union = ((one > 0) | (other > 0)).sum((2, 3)).clamp(min=1)
    return 1 - ((one > 0) != (other > 0)).sum((2, 3)) / union, union


def scene_from(eval_data: str | None) -> Scene:
    path = Path(eval_data or "", _PHOTOGRAPH).absolute()
    return Scene(str(path)) if eval_data and path.is_file() else Scene()


def segmentation_gate(scenario: Scenario, references: References, workers: Workers) -> Outcome:
    (setup, call), scene = ranks_for(scenario, references, workers), scene_from(references.eval_data)
    with tempfile.TemporaryDirectory(prefix="gaudi-models-masks-") as folder:
        device, late_graphs = call(segment, setup, scene, path := f"{folder}/logits.safetensors")[0]
        found = load_file(path)["logits"].clone()
    exact, noisy = (_reference(setup.folder, dtype, scene) for dtype in ("float32", setup.options.dtype))
    outcome = judge_masks(found, exact, noisy, device)
    if not late_graphs:
        return outcome
    late = f"graphs captured or compiled after warm-up: {late_graphs}, over the limit of 0"
    evidence = replace(outcome.evidence, symptoms=[*outcome.evidence.symptoms, COUNTS])
    if outcome.status is Status.PASS:
        return Outcome(Status.REGRESSION, late, evidence=evidence)
    return replace(outcome, details=f"{outcome.details}\n{late}", evidence=evidence)


@functools.lru_cache(maxsize=4)
def _reference(folder: str, dtype: str, scene: Scene) -> Tensor:
    images, prompts = scene.images(), scene.prompts()
    with blamed_on_the_reference(f"run {folder}"):
        return reference_logits(Path(folder), getattr(torch, dtype), images, prompts)
