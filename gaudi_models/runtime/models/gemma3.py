"""Gemma 3's text model, from a checkpoint of its own or from one that also reads pictures."""

from dataclasses import replace

from gaudi_models.inputs.settings import Settings
from gaudi_models.runtime.models import gemma2
from gaudi_models.runtime.models.common import read_windows
from gaudi_models.runtime.models.config import ModelConfig, RopeConfig
from gaudi_models.runtime.models.rope_settings import read_rope

SAMPLE = {
    "num_hidden_layers": 3,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "query_pre_attn_scalar": 10,
    "sliding_window": 22,
    "sliding_window_pattern": 2,
    "hidden_activation": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
    "rope_theta": 90000.0,
    "rope_local_base_freq": 700.0,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}


def read_config(settings: Settings) -> ModelConfig:
    settings.refuse("attn_logit_softcapping")  # transformers ignores it here, and vLLM does not.
    settings = settings.with_defaults(
        vocab_size=262208,
        hidden_size=2304,
        intermediate_size=9216,
        num_hidden_layers=26,
        num_attention_heads=8,
        max_position_embeddings=131072,
        sliding_window=4096,
        attn_logit_softcapping=None,
        final_logit_softcapping=None,
    )
    config = gemma2.read_config(settings.with_values(rope_scaling=None, rope_parameters=None))
    by_type = Settings(settings.values.get("rope_parameters") or {}, f"{settings.source}, rope_parameters").values

    def rope(layer_type: str, theta: float, scaling: object = None) -> RopeConfig:
        own, more = (Settings(each or {}, settings.source).values for each in (by_type.get(layer_type), scaling))
        values = settings.with_values(rope_scaling=None, rope_parameters=own | more, rope_theta=theta)
        return read_rope(values, config.head_dim)

    pattern = settings.integer("sliding_window_pattern", 6)
    return replace(
        config,
        rope=rope("full_attention", settings.number("rope_theta", 1e6), settings.values.get("rope_scaling")),
        local_rope=rope("sliding_attention", settings.number("rope_local_base_freq", 1e4)),
        windows=read_windows(settings, True, lambda layer: (layer + 1) % pattern > 0),
        head_norms=True,
    )


def read_multimodal_config(settings: Settings) -> ModelConfig:
    text = Settings(settings.values.get("text_config") or {}, f"{settings.source}, text_config")
    text.refuse("final_logit_softcapping")  # transformers applies it only without the vision side.
    tied = settings.flag("tie_word_embeddings", True)
    config = read_config(text.with_values(model_type="gemma3_text", tie_word_embeddings=tied))
    return replace(config, text_prefix="language_model", unused=r"(model\.)?(vision_tower|multi_modal_projector)\.")
