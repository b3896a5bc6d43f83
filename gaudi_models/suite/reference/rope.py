"""The two kinds of rotary embedding whose angles depend on how long the text is: dynamic, and LongRoPE."""

import contextlib
import copy
from collections.abc import Iterator
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor


def rope_threshold(model: Any) -> int | None:
    """Returns the length past which the angles change, if there is one."""
    for rotary in _rotaries(model):
        config = rotary.config
        if rotary.rope_type == "dynamic":
            return config.max_position_embeddings
        stated = (getattr(config, "rope_parameters", None) or {}).get("original_max_position_embeddings")
        return stated or getattr(config, "original_max_position_embeddings", config.max_position_embeddings)
    return None


def is_dynamic(model: Any) -> bool:
    return any(rotary.rope_type == "dynamic" for rotary in _rotaries(model))


def reset_rope(model: Any) -> None:
    """transformers' dynamic rope remembers the longest text that it has seen."""
    for rotary in _rotaries(model):
        if rotary.rope_type == "dynamic":
            fresh = type(rotary)(copy.deepcopy(rotary.config))
            rotary.inv_freq, rotary.max_seq_len_cached = fresh.inv_freq, fresh.max_seq_len_cached


@contextlib.contextmanager
def rope_reaching(model: Any, length: int) -> Iterator[None]:
    """A whole prompt is turned by the angles of its length, so each piece of it is shown the last position."""

    def forward(original: Any, hidden: Tensor, position_ids: Tensor) -> tuple[Tensor, ...]:
        last = torch.full_like(position_ids[..., :1], length - 1)
        return tuple(each[..., :-1, :] for each in original(hidden, torch.cat([position_ids, last], -1)))

    with contextlib.ExitStack() as patches:
        for rotary in _rotaries(model):
            patches.enter_context(patch.object(rotary, "forward", partial(forward, rotary.forward)))
        yield


def _rotaries(model: Any) -> list[Any]:
    if "length_dependent" not in vars(model):  # A large model has tens of thousands of modules.
        kinds = ("dynamic", "longrope")
        found = [each for each in model.modules() if vars(each).get("rope_type") in kinds and hasattr(each, "inv_freq")]
        vars(model)["length_dependent"] = found
    return vars(model)["length_dependent"]
