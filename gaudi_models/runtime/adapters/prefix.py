"""Prefix tuning: trained keys and values that every prompt follows."""

from gaudi_models.errors import CheckpointError
from gaudi_models.inputs.adapters import Adapter
from gaudi_models.runtime.backends.base import Backend
from gaudi_models.runtime.models.decoder import Decoder
from gaudi_models.runtime.parallel.group import RankGroup
from gaudi_models.runtime.parallel.plan import deal_heads


def attach_prefix(model: Decoder, adapter: Adapter, backend: Backend, group: RankGroup) -> None:
    config, stored = model.config, adapter.prefix()
    if config.latent:
        raise CheckpointError(f"{adapter.folder} holds a prefix of keys and values, and this model caches a latent")
    shape = (adapter.virtual_tokens, config.num_layers, 2, config.num_kv_heads, config.head_dim)
    if stored.shape != (shape[0], 2 * config.num_layers * config.num_kv_heads * config.head_dim):
        raise CheckpointError(
            f"{adapter.folder}: prompt_embeddings is {list(stored.shape)}, and this model needs keys and values "
            f"of {list(shape)}: was the adapter trained on another model?"
        )
    _, mine = deal_heads(config.num_heads, config.num_kv_heads, group.size)[group.rank]
    by_layer = stored.view(shape)[..., mine.start : mine.stop, :].movedim(0, 2)  # [layers, 2, P, Hkv, D]
    for block, states in zip(model.attention_blocks, by_layer, strict=True):
        block.virtual = states.contiguous().to(backend.dtype).to(backend.device)
    model.virtual_tokens = adapter.virtual_tokens
