"""Reading the attention weights out of any kernel, fused or not, without changing the kernel.

With one-hot values, attention's output is its weights. So `v_proj`'s output is replaced: each key that one query
may see gets the channel of its place in the text, keys that it must not see get channel 0, and padding gets none.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from gaudi_models.triage.locate import operations as op
from gaudi_models.triage.locate.operations import Point
from gaudi_models.triage.locate.taps import Taps

_NOISE_FACTOR = 4.0
_FLOORS = {"float32": 1e-4, "bfloat16": 0.01, "float16": 0.002}  # of a head's weights, which sum to 1
_LEAK_SHARE = 0.25  # a pure leak is at least half of the deviation
_ALIKE = 0.02
_WEIGHTY = 0.05


@dataclass(frozen=True)
class Query:
    layer: int
    position: int
    first_key: int  # under a sliding window
    head_dim: int

    @property
    def point(self) -> Point:
        return Point(self.layer, op.ATTENTION)


def read_weights(query: Query, taps: Taps) -> None:
    """The recorder then has the weights at `query.point`."""

    def one_hot(v: Tensor) -> Tensor:
        marks, visible = torch.zeros(*v.shape[:2], 1, query.head_dim), query.position - query.first_key + 1
        for span in taps.recorder.spans:
            keys = torch.tensor(span.positions)
            channels = 1 + (keys - query.first_key) * (query.head_dim - 1) // visible
            channels[(keys < query.first_key) | (keys > query.position)] = 0
            marks[span.batch, span.first_slot + torch.arange(len(keys)), 0, channels] = 1
        return marks.expand(-1, -1, v.shape[2] // query.head_dim, -1).flatten(2).to(v.dtype).to(v.device)

    taps.after(query.layer, "self_attn.v_proj", one_hot)
    taps.note_input(query.layer, "self_attn.o_proj", query.point)


def explain(found: Tensor, exact: Tensor, noisy: Tensor, dtype: str) -> tuple[str, str]:
    """Weights [heads, D] of the engine and the reference, and [copies, heads, D] of the reference in this dtype.

    Returns the operation at fault, and what shows it.
    """
    if not found.isfinite().all():
        return op.SCORES, "its softmax gives NaN or Inf"
    deviations = (found - exact).abs().sum(1)
    head, limit = (
        int(deviations.argmax()),
        max(_NOISE_FACTOR * (noisy - exact).abs().sum(2).max().item(), _FLOORS[dtype]),
    )
    weights, deviation = found[head], deviations[head].item()
    if deviation <= limit:
        return op.WEIGHTED_VALUES, "its weights are right"
    totals = found.sum(1)
    # A leak takes another share from each head.
    if (
        len(totals) > 1
        and abs(1 - totals[head]) > _LEAK_SHARE * deviation
        and totals.std() < _ALIKE * min(abs(1 - totals.mean()), totals.mean())
    ):
        return op.WEIGHTED_VALUES, f"every head's sum is {totals.mean():.2g} times what it should be"
    forbidden, lost = weights[0].item(), 1 - weights.sum().item()
    if max(forbidden, lost) > _LEAK_SHARE * deviation:
        where = "later tokens, or tokens outside the window" if forbidden > lost else "padding, or slots with no token"
        return op.MASK, f"a head gives {max(forbidden, lost):.0%} of its weight to {where}"
    if ((found == 0).all(0) & (exact.amax(0) > _WEIGHTY)).any():
        return op.MASK, "no head sees some tokens that it should"
    return (
        op.SCORES,
        f"the mask is right, and a head puts {deviation / 2:.0%} of its weight on other tokens than it should",
    )
