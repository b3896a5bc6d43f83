"""The shard plan: a pass over an unloaded decoder that says which slice of each weight is this rank's."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from gaudi_models.errors import OptionError
from gaudi_models.runtime.layers.attention import Attention, AttentionBlock, SinkAttention
from gaudi_models.runtime.layers.basic import Linear
from gaudi_models.runtime.layers.latent_attention import LatentAttention
from gaudi_models.runtime.layers.mlp import FusedMLP, GatedMLP
from gaudi_models.runtime.layers.moe import ExpertBlock
from gaudi_models.runtime.models.decoder import Decoder
from gaudi_models.runtime.parallel.group import RankGroup


@dataclass(frozen=True)
class Share:
    dim: int = 0
    indices: Sequence[int] | None = None  # None: all of it
    zeroed: bool = False  # the bias of a partial sum counts on rank 0 alone

    def of(self, whole: Tensor) -> Tensor:
        """It may be a view."""
        if self.zeroed:
            return torch.zeros_like(whole)
        return whole if self.indices is None else picked(whole, self.dim, self.indices)

    def along(self, dim: int, size: int) -> Sequence[int]:
        return self.indices if self.indices is not None and dim == self.dim else range(size)

    def of_one_expert(self) -> "Share":
        return replace(self, dim=self.dim - 1)


def picked(tensor: Tensor, dim: int, indices: Sequence[int]) -> Tensor:
    """A range gives a view, so nothing else of a mapped file is read."""
    if isinstance(indices, range):
        return tensor[(*[slice(None)] * dim, slice(indices.start, indices.stop, indices.step))]
    return tensor.index_select(dim, torch.tensor(indices))


def deal(count: int, parts: int) -> list[range]:
    """Consecutive ranges that differ in length by at most one."""
    base, extra = divmod(count, parts)
    edges = [part * base + min(part, extra) for part in range(parts + 1)]
    return [range(edges[part], edges[part + 1]) for part in range(parts)]


def deal_heads(heads: int, kv_heads: int, ranks: int) -> list[tuple[range, range]]:
    """Each rank's query heads and KV heads.

    A rank gets whole GQA groups or part of one, so its heads still pair up evenly. With fewer
    KV heads than ranks, the ranks that split a group each hold a copy of its KV head.
    """
    if ranks > heads:
        raise OptionError(f"{ranks} ranks are more than this model's {heads} attention heads")
    group = heads // kv_heads
    if kv_heads >= ranks:
        return [(_scaled(kv, group), kv) for kv in deal(kv_heads, ranks)]
    return [
        (range(kv * group + part.start, kv * group + part.stop), range(kv, kv + 1))
        for kv, sharers in enumerate(deal(ranks, kv_heads))
        for part in deal(group, len(sharers))
    ]


def shard(model: Decoder, group: RankGroup) -> dict[Tensor, Share]:
    """Wires the collectives into `model`. Weights not in the result (norms, routers) are whole on every rank."""
    return _Planner(model, group).shares if group.size > 1 else {}


class _Planner:
    def __init__(self, model: Decoder, group: RankGroup) -> None:
        self.group = group
        self.shares: dict[Tensor, Share] = {}
        self._vocabulary(model)
        heads, kv_heads = deal_heads(model.config.num_heads, model.config.num_kv_heads, group.size)[group.rank]
        for layer in model.layers:
            for block in layer.children():
                if isinstance(block, AttentionBlock):
                    self._attention(block, heads, kv_heads)
                elif isinstance(block, ExpertBlock):
                    self._experts(block)
                elif isinstance(block, GatedMLP | FusedMLP):
                    self._mlp(block)
                    block.combine = group.sum

    def _vocabulary(self, model: Decoder) -> None:
        size = model.config.vocab_size
        mine = self._mine(size)
        self.shares[model.embed_tokens.weight] = self.shares[model.lm_head.weight] = Share(0, mine)
        model.embed_tokens.first_token, model.embed_tokens.combine = mine.start, self.group.sum
        widths = [len(part) for part in deal(size, self.group.size)]
        model.combine_logits = partial(self.group.concatenate, widths=widths)

    def _attention(self, block: AttentionBlock, heads: range, kv_heads: range) -> None:
        if isinstance(block, LatentAttention):  # Every rank makes the whole latent, and keeps it.
            self._by_output(
                block.q_b_proj if block.compresses_queries else block.q_proj, _scaled(heads, block.head_dim)
            )
            self._by_output(block.kv_b_proj, _scaled(heads, block.unturned + block.value_dim))
            self._by_input(block.o_proj, _scaled(heads, block.value_dim))
        elif isinstance(block, Attention):
            self._projections(block, [_scaled(each, block.head_dim) for each in (heads, kv_heads, kv_heads)])
        if isinstance(block, SinkAttention):
            self.shares[block.sinks] = Share(0, heads)
        block.combine, block.start_combining = self.group.sum, self.group.start_sum

    def _projections(self, block: Attention, mine: list[range]) -> None:
        if block.fused_widths:
            self._by_output(block.qkv_proj, _of_each_part(mine, block.fused_widths))
            block.fused_widths = list(map(len, mine))
        else:
            for linear, indices in zip((block.q_proj, block.k_proj, block.v_proj), mine, strict=True):
                self._by_output(linear, indices)
        self._by_input(block.o_proj, mine[0])

    def _mlp(self, block: GatedMLP | FusedMLP) -> None:
        mine = self._mine(width := block.down_proj.weight.shape[1])
        if isinstance(block, FusedMLP):
            self._by_output(block.gate_up_proj, _of_each_part([mine, mine], [width, width]))
        else:
            self._by_output(block.gate_proj, mine)
            self._by_output(block.up_proj, mine)
        self._by_input(block.down_proj, mine)

    def _experts(self, block: ExpertBlock) -> None:
        """Every rank holds a slice of every expert, so the load is even whatever the routing."""
        experts = block.experts.weights()
        mine, (gate_bias, up_bias, down_bias) = self._mine(experts.gate.shape[1]), experts.biases
        for stacked in (experts.gate, experts.up, gate_bias, up_bias):
            if stacked is not None:
                self.shares[stacked] = Share(1, mine)
        self.shares[experts.down] = Share(2, mine)
        if down_bias is not None:
            self.shares[down_bias] = Share(zeroed=self.group.rank > 0)
        for shared in block.children():
            if isinstance(shared, GatedMLP):
                self._mlp(shared)
        block.combine = self.group.sum

    def _by_output(self, linear: Linear, indices: Sequence[int]) -> None:
        for parameter in linear.parameters():
            self.shares[parameter] = Share(0, indices)

    def _by_input(self, linear: Linear, indices: range) -> None:
        self.shares[linear.weight] = Share(1, indices)
        if linear.bias is not None:
            self.shares[linear.bias] = Share(zeroed=self.group.rank > 0)

    def _mine(self, width: int) -> range:
        if width < self.group.size:
            raise OptionError(f"{self.group.size} ranks are more than a layer of width {width} can feed")
        return deal(width, self.group.size)[self.group.rank]


def _scaled(indices: range, factor: int) -> range:
    return range(indices.start * factor, indices.stop * factor)


def _of_each_part(mine: Sequence[range], widths: Sequence[int]) -> list[int]:
    """Returns the outputs of a fused linear, whose parts have these widths."""
    return [sum(widths[:part]) + index for part, indices in enumerate(mine) for index in indices]
