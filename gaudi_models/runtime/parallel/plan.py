"""The shard plan: a pass over an unloaded decoder that says which slice of each weight is this rank's."""

from dataclasses import dataclass
from functools import partial

from torch import nn

from gaudi_models.errors import OptionError
from gaudi_models.runtime.layers.attention import Attention
from gaudi_models.runtime.layers.basic import Linear
from gaudi_models.runtime.layers.mlp import GatedMLP
from gaudi_models.runtime.layers.moe import MixtureOfExperts
from gaudi_models.runtime.models.decoder import Decoder
from gaudi_models.runtime.parallel.group import RankGroup


@dataclass(frozen=True)
class Share:
    dim: int = 0
    indices: range | None = None  # None: all of it
    zeroed: bool = False  # the bias of a partial sum counts on rank 0 alone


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


def shard(model: Decoder, group: RankGroup) -> dict[nn.Parameter, Share]:
    """Wires the collectives into `model`. Weights not in the result (norms, routers) are whole on every rank."""
    return _Planner(model, group).shares if group.size > 1 else {}


class _Planner:
    def __init__(self, model: Decoder, group: RankGroup) -> None:
        self.group = group
        self.shares: dict[nn.Parameter, Share] = {}
        self._vocabulary(model)
        heads, kv_heads = deal_heads(model.config.num_heads, model.config.num_kv_heads, group.size)[group.rank]
        for layer in model.layers:
            for block in layer.children():
                if isinstance(block, Attention):
                    self._attention(block, heads, kv_heads)
                elif isinstance(block, MixtureOfExperts):
                    self._experts(block)
                elif isinstance(block, GatedMLP):
                    self._mlp(block)
                    block.combine = group.sum

    def _vocabulary(self, model: Decoder) -> None:
        size = model.config.vocab_size
        mine = self._mine(size)
        self.shares[model.embed_tokens.weight] = self.shares[model.lm_head.weight] = Share(0, mine)
        model.embed_tokens.first_token, model.embed_tokens.combine = mine.start, self.group.sum
        widths = [len(part) for part in deal(size, self.group.size)]
        model.combine_logits = partial(self.group.concatenate, widths=widths)

    def _attention(self, block: Attention, heads: range, kv_heads: range) -> None:
        self._by_output(block.q_proj, _scaled(heads, block.head_dim))
        self._by_output(block.k_proj, _scaled(kv_heads, block.head_dim))
        self._by_output(block.v_proj, _scaled(kv_heads, block.head_dim))
        self._by_input(block.o_proj, _scaled(heads, block.head_dim))
        block.combine, block.start_combining = self.group.sum, self.group.start_sum

    def _mlp(self, block: GatedMLP) -> None:
        mine = self._mine(block.gate_proj.weight.shape[0])
        self._by_output(block.gate_proj, mine)
        self._by_output(block.up_proj, mine)
        self._by_input(block.down_proj, mine)

    def _experts(self, block: MixtureOfExperts) -> None:
        """Every rank holds a slice of every expert, so the load is even whatever the routing."""
        experts = block.experts
        mine = self._mine(experts.gate_proj.shape[1])
        self.shares[experts.gate_proj] = self.shares[experts.up_proj] = Share(1, mine)
        self.shares[experts.down_proj] = Share(2, mine)
        if block.shared_expert is not None:
            self._mlp(block.shared_expert)
        block.combine = self.group.sum

    def _by_output(self, linear: Linear, indices: range) -> None:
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
