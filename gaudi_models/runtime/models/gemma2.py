from dataclasses import replace

from gaudi_models.inputs.settings import Settings
from gaudi_models.runtime.models.common import read_decoder, read_windows
from gaudi_models.runtime.models.config import ModelConfig

SAMPLE = {
    "num_key_value_heads": 4,
    "head_dim": 16,
    "query_pre_attn_scalar": 12,
    "attn_logit_softcapping": 4.0,  # low enough that ordinary scores feel it
    "final_logit_softcapping": 12.0,
    "sliding_window": 20,
    "hidden_activation": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
    "rope_theta": 4000.0,
}


def read_config(settings: Settings) -> ModelConfig:
    settings.refuse("use_bidirectional_attention", harmless=False)
    settings = settings.with_defaults(
        num_key_value_heads=4,
        head_dim=256,
        max_position_embeddings=8192,
        hidden_activation="gelu_pytorch_tanh",
        tie_word_embeddings=True,
        pad_token_id=0,
        sliding_window=4096,
        attn_logit_softcapping=50.0,
        final_logit_softcapping=30.0,
    )
    config, bias = read_decoder(settings, "hidden_activation"), settings.flag("attention_bias")

    def cap(key: str) -> float | None:
        return settings.number(key) if settings.has(key) else None

    return replace(
        config,
        windows=read_windows(settings, True, lambda layer: layer % 2 == 0),
        qkv_bias=bias,
        output_bias=bias,
        norm_offset=1.0,
        sandwich_norms=True,
        embedding_scale=config.hidden_size**0.5,
        attention_scale=settings.number("query_pre_attn_scalar", 256) ** -0.5,
        attention_cap=cap("attn_logit_softcapping"),
        logit_cap=cap("final_logit_softcapping"),
    )
