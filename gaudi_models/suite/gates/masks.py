"""The segmentation gate: each mask and its logits against the fp32 reference. Tensors are [images, prompts, H, W]."""

import itertools
import math

from torch import Tensor

from gaudi_models.errors import GaudiModelsError
from gaudi_models.suite.evidence import NOT_FINITE, NUMBERS, Accuracy, Evidence, Judged, brief
from gaudi_models.suite.gates.outputs import FP32_FLOOR, MEAN_FACTOR, STEP_FACTOR
from gaudi_models.suite.outcome import Outcome, Status

_STRAY_PIXELS = 4  # so that a mask of a few pixels is not failed for one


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
        return Outcome(Status.REGRESSION, problems[0], "\n".join([f"All findings, on {device}:", *problems]), evidence)
    return Outcome(Status.PASS, f"{load:.0%} of the limit, IoU {overlaps.min():.3f} or more, on {device}", "", evidence)


def _overlap(one: Tensor, other: Tensor) -> tuple[Tensor, Tensor]:
    """The IoU of the masks at a probability of one half, and the pixels in either. Two empty masks agree."""
    union = ((one > 0) | (other > 0)).sum((2, 3)).clamp(min=1)
    return 1 - ((one > 0) != (other > 0)).sum((2, 3)) / union, union
