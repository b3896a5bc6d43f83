"""Keeping the reference's KV cache on disk, so that a long text needs memory for one layer's keys only."""

import contextlib
import tempfile
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy
import torch
from torch import Tensor

_MOST_IN_MEMORY = 2**29  # bytes


@contextlib.contextmanager
def spilled_if_large(model: Any, tokens: int) -> Iterator[None]:
    config, layers = model.config, model.model.layers
    values = 2 * len(layers) * config.num_key_value_heads * layers[0].self_attn.head_dim * tokens
    with contextlib.ExitStack() as hooks:
        if values * model.dtype.itemsize > _MOST_IN_MEMORY:
            for index, layer in enumerate(layers):
                hooks.enter_context(layer.register_forward_hook(partial(_spill, index), with_kwargs=True))
        yield


def _spill(index: int, _: Any, __: Any, keywords: dict[str, Any], ___: Any) -> None:
    from transformers import Cache

    # The keyword's name differs between releases of transformers.
    held = next(each for each in keywords.values() if isinstance(each, Cache)).layers[index]
    held.keys, held.values = _mapped(held.keys), _mapped(held.values)


def _mapped(tensor: Tensor) -> Tensor:
    """Returns a copy in a nameless file, whose pages take no memory until they are read."""
    with tempfile.TemporaryFile() as file:
        tensor.contiguous().view(torch.uint8).numpy().tofile(file)
        return torch.from_numpy(numpy.memmap(file, numpy.uint8, "c")).view(tensor.dtype).view(tensor.shape)
