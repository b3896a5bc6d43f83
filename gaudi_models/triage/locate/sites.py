"""The tensors that any model shows at the edges of its modules, and how to read them token by token."""

from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from gaudi_models.triage.locate.operations import Point

ENTER, LEAVE = "enter", "leave"
# A router's call of topk counts as an event of its module, with these two tensors.
CHOOSE, SCORES, BEST = "choose", "scores", "best"
HEAD = "lm_head"  # The output embedding has this name in the layer after the last, whatever the model calls it.
UNREADABLE = 0
TOKEN_AXES = (1, 2)


@dataclass(frozen=True)
class Event:
    layer: int
    module: str  # Its name inside the layer, which is empty for the layer itself.
    kind: str  # ENTER, LEAVE, or CHOOSE followed by the call's number in the module

    def point(self, tensor: str) -> Point:
        return Point(self.layer, f"{self.module} {self.kind} {tensor}")


@dataclass(frozen=True)
class Site:
    event: Event
    tensor: str  # Which of the event's tensors it is.
    axis: int  # One of TOKEN_AXES, or UNREADABLE.
    width: int  # values for each token

    @property
    def point(self) -> Point:
        return self.event.point(self.tensor)


@dataclass(frozen=True)
class Survey:
    """What the reference shows."""

    stack: str  # The name of its list of layers.
    layers: int
    sites: list[Site]  # in the order of a pass
    routed: list[Event]  # The entry to each block that has experts.

    @cached_property
    def by_point(self) -> dict[Point, Site]:
        return {site.point: site for site in self.sites}


def by_token(tensor: Tensor, axis: int, shape: tuple[int, int]) -> Tensor | None:
    """Returns [B, T, W], or None if a tensor of this shape cannot hold the pass's tokens on that axis.

    Axis 1 reads [B, T, ...] and [B * T * n, ...]. Axis 2 reads [B, n, T, ...], as heads and convolutions lie.
    """
    if axis == UNREADABLE or tensor.dim() <= axis or not tensor.numel():
        return None
    tensor = tensor.movedim(axis, 1)
    flat = axis == 1 and len(tensor) % (shape[0] * shape[1]) == 0 and (tensor.dim() == 2 or len(tensor) != shape[0])
    return tensor.reshape(*shape, -1) if flat or tensor.shape[:2] == shape else None
