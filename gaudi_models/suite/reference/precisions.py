"""How transformers is run to learn what each precision costs."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from gaudi_models.base.options import NOTHING, ROUNDINGS, precision_name
from gaudi_models.inputs.checkpoint import Checkpoint
from gaudi_models.suite.reference import engine_rounding


class Precision(NamedTuple):
    dtype: torch.dtype
    attention: str
    # It adds to a loaded model whatever else the engine rounds.
    install: Callable[[Any, Checkpoint], None] = lambda model, checkpoint: None


EXACT = Precision(torch.float32, "sdpa")
_HALVES = {
    "bfloat16": Precision(torch.bfloat16, "sdpa"),
    "bfloat16_scores": Precision(torch.bfloat16, "eager"),  # for runs that ask for rounded scores
    "float16": Precision(torch.float16, "sdpa"),
}
PRECISIONS = {
    "float32": Precision(torch.float32, "eager", engine_rounding.say_what_float32_leaves_out),
    **{precision_name(name, (NOTHING,)): how for name, how in _HALVES.items()},
    **{
        precision_name(name, stated): how._replace(install=partial(engine_rounding.install, stated))
        for name, how in _HALVES.items()
        for stated in ((), ROUNDINGS[:1], ROUNDINGS[1:], ROUNDINGS)
    },
}
