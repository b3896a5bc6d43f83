"""Points that no module's input or output shows: those inside our attention, and their equals in the reference."""

import sys
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gaudi_models.runtime.backends.attention import Visibility
from gaudi_models.runtime.backends.fp8 import FP8
from gaudi_models.triage.hooks import on_host
from gaudi_models.triage.locate import operations as op
from gaudi_models.triage.locate.alignment import RequestRows
from gaudi_models.triage.locate.operations import Point
from gaudi_models.triage.locate.taps import Taps


def note_our_attention(taps: Taps, model: nn.Module, rows: RequestRows) -> None:
    """The rotated queries and keys, and in decode the mean of what was read from the cache."""
    recorder = taps.recorder
    entered: list[int] = []

    def see(q: Tensor, k: Tensor, v: Tensor, visibility: Visibility, *_: Any) -> None:
        layer, decodes = entered.pop(), k.shape[2] > q.shape[2]
        recorder.note(Point(layer, op.ROTATED_QUERIES), _by_token(q))
        if k.dtype == FP8 or visibility.gathered:  # the reference has no equal of these
            return
        if not decodes:
            recorder.note(Point(layer, op.ROTATED_KEYS), _by_token(k))
            return
        for operation, cached in ((op.CACHED_KEYS, _by_token(k)), (op.CACHED_VALUES, _by_token(v))):
            means = 0 * cached.sum(1, keepdim=True)  # NaN if any slot holds one, since a mask will not hide that
            for span in recorder.spans:
                means[span.batch] += cached[span.batch, rows.padding[span.row] :][: span.positions.stop].mean(0)
            recorder.note(Point(layer, operation), means)

    for layer in taps.layers:
        taps.before(layer, "self_attn", lambda *_, layer=layer: entered.append(layer))
    taps.hooks.before_attention(model, see)


def note_inside_the_reference(taps: Taps, config: Any, preferences: dict[int, Tensor]) -> None:
    """The routers are held to the `preferences`; see `Routing`."""
    for layer in taps.layers:
        _note_rotation(taps, layer)
        if isinstance(taps.module(layer, "mlp.experts"), nn.ModuleList):
            _note_listed_experts(taps, layer, config, preferences.get(layer))


def _note_rotation(taps: Taps, layer: int) -> None:
    """From transformers' own projections and its own rotation."""
    attention, note = taps.module(layer, "self_attn"), taps.recorder.note
    rotate = sys.modules[type(attention).__module__].apply_rotary_pos_emb
    seen: dict[str, Any] = {}
    history: dict[str, list[Tensor]] = {op.CACHED_KEYS: [], op.CACHED_VALUES: []}

    def heads(name: str) -> Tensor:
        return seen.pop(name).flatten(2).unflatten(2, (-1, attention.head_dim)).transpose(1, 2)

    def see(v: Tensor) -> None:
        # Copies have their positions shifted, so all are turned by the first copy's angles.
        q, k = rotate(heads("q"), heads("k"), *(each[:1] for each in seen.pop("angles")))
        note(Point(layer, op.ROTATED_QUERIES), _by_token(q))
        note(Point(layer, op.ROTATED_KEYS), _by_token(k))
        for operation, new in ((op.CACHED_KEYS, _by_token(k)), (op.CACHED_VALUES, on_host(v))):
            history[operation].append(new)
            sums = torch.cat(history[operation], 1).cumsum(1)
            note(Point(layer, operation), (sums / torch.arange(1, sums.shape[1] + 1)[:, None])[:, -new.shape[1] :])

    taps.before(layer, "self_attn", lambda *_, **given: seen.update(angles=given["position_embeddings"]))
    for name in ("q_proj", "q_norm", "k_proj", "k_norm"):  # a norm, if there is one, has the last word
        taps.after(layer, f"self_attn.{name}", partial(seen.__setitem__, name[0]))
    taps.after(layer, "self_attn.v_proj", see)


def _note_listed_experts(taps: Taps, layer: int, config: Any, preferred: Tensor | None) -> None:
    """transformers 4 loops over its experts inside the block, so their weights and their sum are worked out here."""
    seen: dict[str, Tensor] = {}
    done = 0

    def see(total: Tensor) -> None:
        nonlocal done
        shares, (copies, tokens, _) = on_host(seen.pop("gate")).softmax(-1), total.shape
        scores = shares if preferred is None else preferred[0, done : done + tokens].repeat(copies, 1)
        done += tokens
        weights = shares.where(scores >= scores.sort().values[:, -config.num_experts_per_tok, None], 0)
        routed = on_host(total).flatten(0, 1)
        if seen:
            routed -= on_host(seen.pop("shared_expert")) * on_host(seen.pop("shared_expert_gate")).sigmoid()
        normalized = getattr(config, "norm_topk_prob", True)
        taps.recorder.note(Point(layer, op.ROUTING), weights / weights.sum(-1, True) if normalized else weights)
        taps.recorder.note(Point(layer, op.ROUTED_EXPERTS), routed)

    for name in ("gate", "shared_expert", "shared_expert_gate"):
        taps.after(layer, f"mlp.{name}", partial(seen.__setitem__, name))
    taps.after(layer, "mlp", see)


def _by_token(states: Tensor) -> Tensor:
    """[B, H, T, D] to [B, T, H * D], on the host."""
    return on_host(states).transpose(1, 2).flatten(2)
