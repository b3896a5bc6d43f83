from dataclasses import replace

from gaudi_models.inputs.settings import Settings
from gaudi_models.runtime.models.common import read_decoder
from gaudi_models.runtime.models.config import ModelConfig

SAMPLE = {
    "num_key_value_heads": 1,
    "head_dim": 32,
    "hidden_act": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
    "rope_theta": 3000.0,
}


def read_config(settings: Settings) -> ModelConfig:
    settings.refuse("use_bidirectional_attention", harmless=False)
    settings = settings.with_defaults(
        num_key_value_heads=16,
        head_dim=256,
        max_position_embeddings=8192,
        hidden_act="gelu_pytorch_tanh",
        tie_word_embeddings=True,
        pad_token_id=0,
    )
    config = read_decoder(settings)
    bias = settings.flag("attention_bias")
    return replace(
        config,
        # The first releases say "gelu" and were trained with the tanh form.
        activation="gelu_tanh" if config.activation == "gelu" else config.activation,
        qkv_bias=bias,
        output_bias=bias,
        norm_offset=1.0,
        embedding_scale=config.hidden_size**0.5,
    )
