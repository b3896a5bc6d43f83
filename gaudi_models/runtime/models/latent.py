"""The config keys of latent attention."""

from dataclasses import replace

from gaudi_models.base import limits
from gaudi_models.inputs.settings import Settings
from gaudi_models.runtime.models.common import read_decoder
from gaudi_models.runtime.models.config import LatentConfig, ModelConfig
from gaudi_models.runtime.models.rope_settings import rope_settings, yarn_sharpening


def read_latent_decoder(settings: Settings) -> ModelConfig:
    settings = settings.with_defaults(q_lora_rank=1536)
    if (turned := settings.integer("qk_rope_head_dim", 64, limit=limits.HEAD_SIZE)) % 2:
        raise settings.error("qk_rope_head_dim", "must be even")
    config, rope = read_decoder(settings.with_values(head_dim=turned)), rope_settings(settings)
    if config.num_kv_heads != config.num_heads:
        raise settings.error("num_key_value_heads", f"must equal num_attention_heads = {config.num_heads}")
    latent = LatentConfig(
        query_rank=settings.integer("q_lora_rank") if settings.has("q_lora_rank") else 0,
        rank=settings.integer("kv_lora_rank", 512),
        value_dim=settings.integer("v_head_dim", 128, limit=limits.HEAD_SIZE),
        interleaved=settings.flag("rope_interleave"),
    )
    head_dim = settings.integer("qk_nope_head_dim", 128, limit=limits.HEAD_SIZE) + turned
    scale, bias = head_dim**-0.5, settings.flag("attention_bias")
    if config.rope.kind != "default" and rope.values.get("mscale_all_dim"):
        scale *= yarn_sharpening(config.rope.factor, rope.number("mscale_all_dim")) ** 2
    return replace(config, head_dim=head_dim, latent=latent, attention_scale=scale, qkv_bias=bias, output_bias=bias)
