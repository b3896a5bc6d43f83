"""How transformers is run to learn what each precision costs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from gaudi_models.inputs.checkpoint import Checkpoint


class Precision(NamedTuple):
    dtype: torch.dtype
    attention: str
    # It adds to a loaded model whatever else the engine rounds.
    install: Callable[[Any, Checkpoint], None] = lambda model, checkpoint: None


EXACT = Precision(torch.float32, "sdpa")
PRECISIONS = {
    "float32": Precision(torch.float32, "eager"),
    "bfloat16": Precision(torch.bfloat16, "sdpa"),
    "bfloat16_scores": Precision(torch.bfloat16, "eager"),  # for runs that ask for rounded scores
    "float16": Precision(torch.float16, "sdpa"),
}
