"""Phi-3, Phi-3.5, Phi-4 and Phi-4-mini."""

from dataclasses import replace

from gaudi_models.inputs.settings import Settings
from gaudi_models.runtime.models.common import read_decoder, read_windows
from gaudi_models.runtime.models.config import ModelConfig
from gaudi_models.runtime.models.rope_settings import read_rope, rope_settings

SAMPLE = {
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "partial_rotary_factor": 0.7,
    "original_max_position_embeddings": 70,  # The usual workload's longest row outgrows it while it decodes.
    "rope_scaling": {"type": "longrope", "short_factor": [1.0, 1.2, 1.5, 2.0], "long_factor": [1.5, 3.0, 9.0, 30.0]},
    "rope_theta": 2000.0,
}
_OLD_NAMES = ("su", "yarn")  # The first releases call LongRoPE so.


def read_config(settings: Settings) -> ModelConfig:
    settings = settings.with_defaults(
        max_position_embeddings=4096, original_max_position_embeddings=4096, rms_norm_eps=1e-5, pad_token_id=32000
    )
    rope = rope_settings(settings).values
    if rope.get("rope_type", rope.get("type")) in _OLD_NAMES:
        settings = settings.with_values(rope_scaling=rope | {"rope_type": "longrope"})
    config = read_decoder(settings.with_values(rope_scaling=None, rope_parameters=None, partial_rotary_factor=None))
    return replace(
        config,
        rope=read_rope(settings, config.head_dim, may_be_partial=True),
        windows=read_windows(settings, True, lambda layer: True),
        fused_weights=True,
        residual_dropout=settings.share("resid_pdrop", 0.0),
    )
