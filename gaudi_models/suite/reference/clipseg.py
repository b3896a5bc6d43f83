"""CLIPSeg's reference: transformers' own forward on the CPU, one picture and one prompt at a time."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor

from gaudi_models.inputs.transformers_compat import dtype_argument


@torch.no_grad()
def reference_logits(
    folder: Path, dtype: torch.dtype, images: Sequence[Image], prompts: Sequence[str | Image]
) -> Tensor:
    """[images, prompts, H, W]."""
    import transformers

    transformers.utils.logging.disable_progress_bar()
    load = transformers.CLIPSegForImageSegmentation.from_pretrained
    model = load(folder, use_safetensors=True, **dtype_argument(dtype)).eval()
    processor = functools.partial(
        transformers.CLIPSegProcessor.from_pretrained(folder, trust_remote_code=False), return_tensors="pt"
    )

    def logits(image: Image, prompt: str | Image) -> Tensor:
        asked: dict[str, Any] = {"text": [prompt]} if isinstance(prompt, str) else {"visual_prompt": [prompt]}
        inputs = processor(images=[image], **asked)
        return model(
            **{name: x.to(dtype) if x.is_floating_point() else x for name, x in inputs.items()}
        ).logits.squeeze()

    return torch.stack([torch.stack([logits(image, prompt) for prompt in prompts]) for image in images]).float()
