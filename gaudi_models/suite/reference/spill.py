"""Keeping the reference's KV cache on disk, so that a long text needs memory for one layer's keys only."""

import contextlib
import tempfile
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy
import torch
from torch import Tensor

from gaudi_models.inputs.architecture import blocks_of, layer_number

_MOST_IN_MEMORY = 2**29  # bytes


@contextlib.contextmanager
def spilled_if_large(model: Any) -> Iterator[None]:
    with contextlib.ExitStack() as hooks:
        for name, layer in blocks_of(model).items():
            hooks.enter_context(layer.register_forward_hook(partial(_spill, layer_number(name)), with_kwargs=True))
        yield


def _spill(index: int, _: Any, arguments: tuple[Any, ...], keywords: dict[str, Any], __: Any) -> None:
    from transformers import Cache

    # The argument's name differs between models, and between releases of transformers.
    cache = next((each for each in (*arguments, *keywords.values()) if isinstance(each, Cache)), None)
    layers = getattr(cache, "layers", ())
    for held in layers[index : index + 1]:
        states = [getattr(held, name, None) for name in ("keys", "values")]
        sizes = [each.nbytes if isinstance(each, Tensor) else 0 for each in states]  # A recurrent layer has neither.
        if all(sizes) and sum(sizes) * len(layers) > _MOST_IN_MEMORY:
            held.keys, held.values = _mapped(held.keys), _mapped(held.values)


def _mapped(tensor: Tensor) -> Tensor:
    """Returns a copy in a nameless file, whose pages take no memory until they are read."""
    with tempfile.TemporaryFile() as file:
        tensor.contiguous().view(torch.uint8).numpy().tofile(file)
        return torch.from_numpy(numpy.memmap(file, numpy.uint8, "c")).view(tensor.dtype).view(tensor.shape)
