"""From tensors to the few numbers that a trace keeps."""

import torch
import torch.nn.functional as F
from torch import Tensor

from gaudi_models.runtime.backends.attention import Scoring, Visibility, mask_of
from gaudi_models.suite.samples.weights import draw
from gaudi_models.triage.hooks import on_host
from gaudi_models.triage.trace.record import SKETCH_SIZE, TensorStats

_QUERIES_AT_ONCE = 256


def describe(name: str, tensor: Tensor, rows: Tensor | None = None) -> TensorStats:
    """`rows` picks the real tokens of a [B, T, ...] tensor."""
    values = on_host(tensor) if rows is None else on_host(tensor)[rows]
    nans, infs = int(values.isnan().sum()), int(values.isinf().sum())
    finite = values[values.isfinite()] if nans or infs else values
    figures = [finite.min(), finite.max(), finite.std(correction=0), finite.abs().mean()] if finite.numel() else []
    low, high, std, mean_size = map(_brief, figures or torch.zeros(4))
    dtype = str(tensor.dtype).removeprefix("torch.")
    sketch = _sketch(values.nan_to_num_(0, 0, 0).reshape(-1, values.shape[-1] if values.dim() else 1))
    return TensorStats(
        name, str(tensor.device), list(tensor.shape), dtype, low, high, std, mean_size, nans, infs, sketch
    )


def _sketch(rows: Tensor) -> list[float]:
    """Each row counts alike, or one token's outliers would hide all other tokens."""
    count, width = rows.shape
    signs = draw("sketch rows", count, SKETCH_SIZE).sign() / rows.norm(dim=1, keepdim=True).clamp(min=1e-20)
    sums = (rows @ draw("sketch columns", width, SKETCH_SIZE).sign() * signs).sum(0)
    return [round(value, 5) for value in (sums / count**0.5).nan_to_num(0, 0, 0).tolist()]


def largest_score(q: Tensor, k: Tensor, visibility: Visibility, scoring: Scoring, real: Tensor) -> float:
    """By size, among the keys that the `real` queries [B, T] may see. A fused kernel shows none, so this is in fp32."""
    q, k = on_host(q), on_host(k).repeat_interleave(q.shape[1] // k.shape[1], 1)
    keys, padding = visibility.span.cpu(), visibility.padding.cpu()
    mask, largest = None if visibility.mask is None else visibility.mask.cpu(), 0.0
    for start in range(0, q.shape[2], _QUERIES_AT_ONCE):
        part = slice(start, start + _QUERIES_AT_ONCE)
        seen = mask_of(keys[part], keys, padding, visibility.window) if mask is None else mask[:, :, part]
        scores = scoring.scores(q[:, :, part] @ k.mT).masked_fill(~(seen & real[:, None, part, None]), 0)
        largest = max(largest, _brief(scores.nan_to_num(0).abs().max()))
    return largest


def mask_in_words(visibility: Visibility, real: Tensor) -> str:
    padding = visibility.padding.tolist()
    if visibility.tiled:
        return f"one for each tile of queries, padding {padding}, window {visibility.window}"
    if visibility.mask is None:
        return f"the causal flag, after padding {padding}"
    seen = visibility.mask.cpu()[:, 0].sum(-1)  # [B, T]
    newest = real & ~F.pad(real[:, 1:], (0, 1))
    return f"{list(visibility.mask.shape)}, padding {padding}, the newest token sees {seen[newest].tolist()} keys"


def _brief(value: Tensor) -> float:
    return float(f"{value.nan_to_num().item():.6g}")
