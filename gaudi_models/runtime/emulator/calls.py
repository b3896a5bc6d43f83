"""Reading one torch call: its tensors, its shapes, and whether the host has to see the card's data."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

# They answer from a tensor's description, and never touch its data.
DESCRIBING = frozenset(
    "size dim numel nelement stride element_size storage_offset is_contiguous is_floating_point is_complex "
    "data_ptr untyped_storage requires_grad_ __len__ __hash__ __set__ _has_compatible_shallow_copy_type".split()
)
_READS = frozenset(
    "item tolist equal allclose is_nonzero __bool__ __int__ __float__ __index__ __complex__ __contains__ "
    "__repr__ __format__ __reduce_ex__".split()
)
_SHAPED_BY_DATA = frozenset("nonzero argwhere unique unique_consecutive masked_select bincount".split())
_TAKE_NUMBERS = frozenset(  # a tensor among their later arguments is read as a Python number
    "view reshape expand repeat narrow split new_zeros new_ones new_empty new_full".split()
)
_FACTORIES = frozenset("arange zeros ones empty full".split())
_IN_PLACE_OPERATORS = frozenset(
    f"__{name}__" for name in "setitem iadd isub imul itruediv ifloordiv imod ipow iand ior ixor".split()
)


def survey(value: Any, tensors: list[Tensor]) -> Hashable:
    """What a compiled graph depends on: everything but the tensors' values. The tensors are collected."""
    if isinstance(value, Tensor):
        tensors.append(value)
        return value.shape, value.dtype
    if isinstance(value, (tuple, list)):
        return tuple([survey(item, tensors) for item in value])
    if isinstance(value, slice):
        return survey((value.start, value.stop, value.step), tensors)
    if isinstance(value, dict):
        return survey(tuple(value.items()), tensors)
    return value if type(value).__hash__ is not None else type(value).__name__


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    tensors: list[Tensor] = []
    survey(value, tensors)
    return tensors


def changes_in_place(name: str, kwargs: dict[str, Any]) -> bool:
    return (name[-1] == "_" and name[-2] != "_") or name in _IN_PLACE_OPERATORS or bool(kwargs.get("inplace"))


def why_the_host_waits(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: list[Tensor]) -> str | None:
    if name in _READS or name in _FACTORIES or (name in _TAKE_NUMBERS and len(tensors) > 1):
        return f"a read back to the host ({name})"
    shaped_by_data = (
        name in _SHAPED_BY_DATA
        or (name == "where" and len(args) + len(kwargs) == 1)
        or (name == "repeat_interleave" and len(tensors) > 1 and "output_size" not in kwargs)
        or (name == "one_hot" and len(args) + len(kwargs) == 1)
        or (name in ("__getitem__", "__setitem__") and len(tensors) > 1 and _selects_by_data(args[1]))
    )
    return f"a shape that depends on data ({name})" if shaped_by_data else None


def _selects_by_data(index: Any) -> bool:
    if isinstance(index, tuple):
        return any(map(_selects_by_data, index))
    if isinstance(index, slice):
        return bool(tensors_in(index))
    # A single number in a tensor is read and used as a Python index.
    return isinstance(index, Tensor) and (index.dtype == torch.bool or index.dim() == 0)
