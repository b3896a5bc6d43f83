"""Which tensors are on the card. All live in host memory; the card's carry a mark on their storage."""

import torch
from torch import Tensor

from gaudi_models.runtime.emulator.card import CARD, CardError

HPU = torch.device("hpu", 0)
_INT32 = torch.iinfo(torch.int32)


class _Allocation:
    """Lives as long as the storage does."""

    __slots__ = ("card", "size")

    def __init__(self, size: int) -> None:
        self.card, self.size = CARD, size
        CARD.in_use += size
        if CARD.in_use > CARD.capacity:
            raise CardError(f"out of memory: allocation failed for {size} bytes, on a card of {CARD.capacity}")
        CARD.peak = max(CARD.peak, CARD.in_use)

    def __del__(self) -> None:
        self.card.in_use -= self.size


def on_card(tensor: Tensor) -> bool:
    return hasattr(tensor.untyped_storage(), "allocation")


def place(tensor: Tensor) -> bool:
    """Marks a result as the card's. False if it already was, so is a view or was changed in place."""
    storage = tensor.untyped_storage()
    if hasattr(storage, "allocation"):
        return False
    storage.allocation = _Allocation(storage.nbytes())  # type: ignore[attr-defined]
    return True


def upload(tensor: Tensor) -> Tensor:
    """A copy on the card."""
    if CARD.lazy and tensor.dtype == torch.int64 and not tensor.equal(tensor.clamp(_INT32.min, _INT32.max)):
        raise CardError("lazy mode computes int64 as int32, and this tensor holds larger values")
    copy = tensor.clone()
    place(copy)
    return copy


def view_history(tensor: Tensor) -> int | None:
    """None for a tensor that is no view."""
    return getattr(tensor, "_view_history", None)


def note_view(view: Tensor, source: Tensor, how: int) -> None:
    view._view_history = hash((view_history(source), how))  # type: ignore[attr-defined]
