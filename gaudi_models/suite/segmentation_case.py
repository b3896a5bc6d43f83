"""Running one CLIPSeg case against the reference."""

import functools
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from gaudi_models.suite.evidence import COUNTS
from gaudi_models.suite.gates.masks import judge_masks
from gaudi_models.suite.jobs import Setup
from gaudi_models.suite.outcome import Outcome, Status
from gaudi_models.suite.output_case import Call
from gaudi_models.suite.reference import blamed_on_the_reference
from gaudi_models.suite.reference.clipseg import reference_logits
from gaudi_models.suite.segmentation_job import Scene, segment

_PHOTOGRAPH = "images/coco-39769.png"


def scene_from(eval_data: str | None) -> Scene:
    path = Path(eval_data or "", _PHOTOGRAPH).absolute()
    return Scene(str(path)) if eval_data and path.is_file() else Scene()


def run_segmentation_case(setup: Setup, scene: Scene, call: Call) -> Outcome:
    with tempfile.TemporaryDirectory(prefix="gaudi-models-masks-") as folder:
        device, late_graphs = call(segment, (setup, scene, path := f"{folder}/logits.safetensors"))[0]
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
